"""The search for one task's best choice."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from clinfer.errors import DeviceError, Error
from clinfer.tuning.levels import EFFORTS, FEWEST_CANDIDATES, Level, reached
from clinfer.tuning.measure import Bench, agree
from clinfer.tuning.task import Choice, Task, Trial

_TOLERANCE = 1e-4
_FINALISTS = 3
_WORTHWHILE = 0.97
"""A choice replaces the default only below this share of its time."""


@dataclass(frozen=True)
class TuningResult:
    """What tuning one task found. Times are of one use."""

    key: str
    label: str
    uses: int
    choice: Choice
    level: Level
    """Lower than the level asked for when the budget cut the search short."""
    default_ms: float
    best_ms: float
    tried: int
    skipped: tuple[tuple[Choice, str], ...]
    """Candidates that failed or computed something else, each with the reason."""

    @property
    def speedup(self) -> float:
        return self.default_ms / self.best_ms


@dataclass(frozen=True)
class _Entrant:
    """A candidate that has been checked and timed."""

    choice: Choice
    trial: Trial
    share: float
    """Its time as a share of the default's."""


class DeviceLostError(DeviceError):
    """The error for a candidate that left the device unable to run even the default."""

    def __init__(self, message: str, choice: Choice) -> None:
        super().__init__(message)
        self.choice = choice


class Search:
    """A hill climb through a task's candidates, each timed against the best so far, which ends in a final."""

    def __init__(self, task: Task, bench: Bench, level: Level, announce: Callable[[Choice | None], None]) -> None:
        self._task = task
        self._bench = bench
        self._level = level
        self._effort = EFFORTS[level]
        self._announce = announce
        self._default = _Entrant(task.default, task.prepare(task.default), 1.0)
        self._expected = bench.outputs(self._default.trial)
        self._leaders = [self._default]
        self._leader_seconds = 0.0
        self._tried = 0
        self._skipped: list[tuple[Choice, str]] = []

    def run(
        self, deadline: float, cutoff: float, earlier: Choice | None, fatal: Callable[[Choice], bool]
    ) -> TuningResult | None:
        """Search from an `earlier` result until `deadline`, or beyond it while too few candidates have been tried.

        None if they are still too few at `cutoff`.
        """
        seen = {self._default.choice}
        if earlier is not None and earlier not in seen and not fatal(earlier):
            seen.add(earlier)
            self._try(earlier)
        level, began, fresh = self._level, time.perf_counter(), 0
        best = self._leaders[0].choice
        waiting = deque(self._task.candidates(best))
        while waiting and self._tried < self._effort.candidates:
            choice = waiting.popleft()
            if choice in seen:
                continue
            seen.add(choice)
            if fatal(choice):
                self._skipped.append((choice, "an earlier process died while trying it"))
                continue
            now = time.perf_counter()
            if self._tried < FEWEST_CANDIDATES:
                if now > cutoff:
                    return None
            elif now + (now - began) / fresh + self._final_seconds() > deadline:
                level = reached(self._tried)
                break
            self._try(choice)
            fresh += 1
            if self._leaders[0].choice != best:
                best = self._leaders[0].choice
                waiting.extendleft(reversed(self._task.candidates(best)))
        choice, default_ns, best_ns = self._final()
        task, skipped = self._task, tuple(self._skipped)
        return TuningResult(
            task.key, task.label, task.uses, choice, level, default_ns / 1e6, best_ns / 1e6, self._tried, skipped
        )

    def _try(self, choice: Choice) -> None:
        self._tried += 1
        self._announce(choice)
        try:
            trial = self._task.prepare(choice)
            if self._is_right(choice, trial):
                leader = self._leaders[0]
                leader_ns, trial_ns = self._bench.compare([leader.trial, trial], self._effort.screening)
                self._leader_seconds = leader_ns / 1e9
                self._leaders.append(_Entrant(choice, trial, leader.share * trial_ns / leader_ns))
                self._leaders = sorted(self._leaders, key=lambda entrant: entrant.share)[:_FINALISTS]
        except Error as error:
            self._skipped.append((choice, str(error)))
            self._check_device(choice, error)
        finally:
            self._announce(None)

    def _is_right(self, choice: Choice, trial: Trial) -> bool:
        tolerance = getattr(trial, "tolerance", getattr(self._task, "tolerance", _TOLERANCE))
        right = agree(self._bench.outputs(trial), self._expected, tolerance)
        if not right:
            self._skipped.append((choice, "its output differs from the default's"))
        return right

    def _check_device(self, choice: Choice, error: Error) -> None:
        # After a bad memory access, NVIDIA's driver fails every later call in the context.
        try:
            self._bench.sample(self._default.trial)
        except DeviceError:
            message = f"the device stopped working when {self._task.label} was tried as {choice}: {error}"
            raise DeviceLostError(message, choice) from error

    def _final_seconds(self) -> float:
        sampling = self._effort.final
        return 2 * max(sampling.seconds, sampling.fewest * 3 * self._leader_seconds)

    def _final(self) -> tuple[Choice, float, float]:
        """The winner, the default's time and the winner's."""
        default, sampling = self._default, self._effort.final
        # Screening is noisy, so whatever came near the default gets a second chance.
        finalists = [entrant for entrant in self._leaders if entrant is not default and entrant.share < 1.1]
        default_ns, *times = self._bench.compare([entrant.trial for entrant in (default, *finalists)], sampling)
        for final_ns, entrant in sorted(zip(times, finalists, strict=True), key=lambda pair: pair[0]):
            # A race can pass one check, and the fastest of several is partly the luckiest: so both are repeated.
            if final_ns < _WORTHWHILE * default_ns and self._is_right(entrant.choice, entrant.trial):
                again_default_ns, again_ns = self._bench.compare([default.trial, entrant.trial], sampling)
                if again_ns < _WORTHWHILE * again_default_ns:
                    return entrant.choice, again_default_ns, again_ns
        return default.choice, default_ns, default_ns
