"""Places activations in one arena, so that those never alive together share memory."""

import heapq
import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

MOST_PAIRS = 500_000
"""Of tensors that are alive together. Careful placing takes time for each pair."""


class Lifetime(NamedTuple):
    """From the step that writes a tensor to the last that reads it, both included."""

    first: int
    last: int
    nbytes: int


@dataclass(frozen=True)
class MemoryPlan(Generic[Key]):
    offsets: Mapping[Key, int]
    nbytes: int
    peak_live_bytes: int
    """The largest set of tensors alive at once, which no placement can beat."""


# Placing greedily is quick, but no one order is always best.
_ORDERS: tuple[Callable[[Lifetime], tuple[int, int]], ...] = (
    lambda life: (-life.nbytes, life.first),
    lambda life: (-life.nbytes, -life.last),
    lambda life: (-life.nbytes * (life.last - life.first + 1), life.first),
    lambda life: (life.first - life.last, -life.nbytes),
    lambda life: (life.first, -life.nbytes),
)


def plan_memory(lifetimes: Mapping[Key, Lifetime], alignment: int, reuse: bool = True) -> MemoryPlan[Key]:
    sizes = {key: life.nbytes + -life.nbytes % alignment for key, life in lifetimes.items()}
    peak = _peak(lifetimes, {key: life.nbytes for key, life in lifetimes.items()})
    if not reuse:
        starts = list(itertools.accumulate(sizes.values(), initial=0))
        return MemoryPlan(dict(zip(sizes, starts, strict=False)), starts[-1], peak)
    rivals = _overlapping(lifetimes)
    if rivals is None:
        return MemoryPlan(*_by_size(lifetimes, sizes), peak)
    floor, plans = _peak(lifetimes, sizes), []
    for order in _ORDERS:
        offsets: dict[Key, int] = {}
        for key, _ in sorted(lifetimes.items(), key=lambda item: order(item[1])):
            offset = 0
            for start, size in sorted((offsets[rival], sizes[rival]) for rival in rivals[key] if rival in offsets):
                if start - offset >= sizes[key]:
                    break
                offset = max(offset, start + size)
            offsets[key] = offset
        plans.append(MemoryPlan(offsets, max((offsets[key] + sizes[key] for key in offsets), default=0), peak))
        if plans[-1].nbytes <= 1.02 * floor:
            break
    return min(plans, key=lambda plan: plan.nbytes)


def _by_size(lifetimes: Mapping[Key, Lifetime], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """The offsets and their end, in one sweep: a tensor takes the place of a dead one of its size, or a new place."""
    places: dict[int, list[tuple[int, int]]] = {}  # for each size, a heap of (last use, offset)
    offsets, end = {}, 0
    for key, life in sorted(lifetimes.items(), key=lambda item: item[1].first):
        taken = places.setdefault(sizes[key], [])
        if taken and taken[0][0] < life.first:
            offsets[key] = heapq.heappop(taken)[1]
        else:
            offsets[key], end = end, end + sizes[key]
        heapq.heappush(taken, (life.last, offsets[key]))
    return offsets, end


def _peak(lifetimes: Mapping[Key, Lifetime], sizes: Mapping[Key, int]) -> int:
    changes = [(life.first, sizes[key]) for key, life in lifetimes.items()]
    changes += [(life.last + 1, -sizes[key]) for key, life in lifetimes.items()]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _overlapping(lifetimes: Mapping[Key, Lifetime]) -> dict[Key, list[Key]] | None:
    """None if there are too many pairs."""
    pairs = 0
    rivals: dict[Key, list[Key]] = {}
    alive: list[Key] = []
    for key, life in sorted(lifetimes.items(), key=lambda item: item[1].first):
        rivals[key] = [each for each in alive if lifetimes[each].last >= life.first]
        pairs += len(rivals[key])
        if pairs > MOST_PAIRS:
            return None
        alive = [*rivals[key], key]
        for each in rivals[key]:
            rivals[each].append(key)
    return rivals
