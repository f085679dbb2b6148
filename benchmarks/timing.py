"""Times several runners in turns, so that whatever else the machine does hits them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median

__all__ = ["PAUSE", "in_turns"]

PAUSE = 0.25
"""A thread pool spins for a while after its last job. These seconds let it fall asleep before the next turn."""


def in_turns(
    runners: Mapping[str, Callable[[], object]], rounds: int, turn: float = 0.4, pause: float = PAUSE
) -> dict[str, float]:
    """Each one's time in ms: the median, over the rounds, of the median of a turn of `turn` seconds."""
    medians: dict[str, list[float]] = {name: [] for name in runners}
    names = list(runners)
    for _ in range(rounds if names else 0):
        for name in names:
            time.sleep(pause)
            _samples(runners[name], turn / 4, at_least=1)  # Wakes threads and clocks, and refills caches.
            medians[name].append(median(_samples(runners[name], turn, at_least=3)))
        names = [*names[1:], names[0]]
    return {name: 1e3 * median(times) for name, times in medians.items()}


def _samples(run: Callable[[], object], duration: float, at_least: int) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + duration
    while len(samples) < at_least or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return samples
