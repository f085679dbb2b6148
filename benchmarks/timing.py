"""Times several runners in turns, so that whatever else the machine does hits them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median

__all__ = ["in_turns", "seconds"]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(
    runners: Mapping[str, Callable[[], object]], rounds: int, turn: float = 0.4, pause: float = 0.25
) -> dict[str, float]:
    """Each one's time in ms: the median, over the rounds, of the median of a turn of `turn` seconds.

    A thread pool spins for a while after its last job. `pause` lets it fall asleep before the next runner starts.
    """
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
        samples.append(seconds(run))
    return samples
