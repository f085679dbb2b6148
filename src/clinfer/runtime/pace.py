"""When a CPU's helpers are worth their processor time."""

import math
import threading
from time import perf_counter

SOON = 1e-3
"""Seconds. Helpers spin for about as long before they give up."""
WORTH_WAKING = 8e-4
"""Seconds of work. A helper takes 0.1 ms to arrive, its caches are cold, and both threads pay for the call."""
WORTH_SHARING = 1.2e-5
"""Seconds of work. In less, passing results between cores takes longer than it saves."""
WINDOW = 0.05
"""Seconds between a thread's judgements of whether it gets a core when it wants one."""
CROWDED = 0.35
"""The share of that time that it must have waited, for helpers to be sent away."""


def scheduled() -> tuple[float, float]:
    """The seconds that this thread has run, and those that it has waited for a core. Zeros if Linux keeps no count."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            ran, waited, _ = file.read(99).split()
    except OSError:
        return 0.0, 0.0
    return int(ran) / 1e9, int(waited) / 1e9


class Caller(threading.local):
    """What is known of the calling thread, whichever executable it runs."""

    latest: "Pace | None" = None
    """Of its last run. Any run that follows soon finds the driver's threads awake."""
    halvings = 0
    """Of its team. When cores are short, a team mostly waits for its members."""
    due = -math.inf
    _seen: tuple[float, float] | None = None

    def judge(self, now: float, threads: int) -> None:
        self.due, counts = now + WINDOW, scheduled()
        before = self._seen = self._seen or counts
        ran, waited = counts[0] - before[0], counts[1] - before[1]
        if ran + waited >= WINDOW / 2:
            self._seen, change = counts, 1 if waited > CROWDED * (ran + waited) else -1
            self.halvings = min(max(self.halvings + change, 0), threads.bit_length() - 1)


caller = Caller()


class Pace:
    """The rhythm of one executable's runs. Each is expected to go as the last one did."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._began = self._ended = -math.inf
        self._is_followed = False
        self.forget()

    def forget(self) -> None:
        """For a new shape, whose time is not known."""
        self._seconds = math.inf

    def begin(self) -> int:
        """How many helpers this run should have."""
        now, latest = perf_counter(), caller.latest or self
        if now > caller.due:
            caller.judge(now, self._threads)
        self._began, caller.latest = now, self
        latest._is_followed = follows = now - latest._ended < SOON
        is_worth_it = self._seconds > (WORTH_SHARING if follows else WORTH_WAKING)
        return (self._threads >> caller.halvings or 1) - 1 if is_worth_it else 0

    def end(self) -> bool:
        """Whether they should stay for the next."""
        self._ended = perf_counter()
        self._seconds = self._ended - self._began
        return self._is_followed
