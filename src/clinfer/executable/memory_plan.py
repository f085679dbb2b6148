"""Places activations in an arena, so that those never alive together share memory.

The arena is one range of offsets, cut into buffers at each multiple of a span. No tensor lies across a cut.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from clinfer.executable.storage import ALIGNMENT, Scratch, Storage

Key = TypeVar("Key", bound=Hashable)

MOST_PAIRS = 500_000
"""Of tensors that are alive together. Careful placing takes time for each pair."""


class Lifetime(NamedTuple):
    """The life of a tensor. It lasts from the step that writes a tensor to the last that reads it, both included."""

    first: int
    last: int
    nbytes: int


@dataclass(frozen=True)
class MemoryPlan(Generic[Key]):
    """Where each tensor lies in an arena."""

    offsets: Mapping[Key, int]
    span: int
    buffers: tuple[int, ...]
    """The bytes of each."""
    peak_live_bytes: int
    """The largest set of tensors alive at once, which no placement can beat."""

    @property
    def nbytes(self) -> int:
        return sum(self.buffers)

    def locate(self, key: Key) -> tuple[int, int]:
        """A tensor's buffer, and its offset in that."""
        return divmod(self.offsets[key], self.span)


# Placing greedily is quick, but no one order is always best.
_ORDERS: tuple[Callable[[Lifetime], tuple[int, int]], ...] = (
    lambda life: (-life.nbytes, life.first),
    lambda life: (-life.nbytes, -life.last),
    lambda life: (-life.nbytes * (life.last - life.first + 1), life.first),
    lambda life: (life.first - life.last, -life.nbytes),
    lambda life: (life.first, -life.nbytes),
)


def plan_memory(
    lifetimes: Mapping[Key, Lifetime], alignment: int, reuse: bool = True, max_buffer: int = 1 << 62
) -> MemoryPlan[Key]:
    """Buffers keep to `max_buffer` bytes unless a single tensor is larger."""
    sizes = {key: life.nbytes + -life.nbytes % alignment for key, life in lifetimes.items()}
    peak = _peak(lifetimes, {key: life.nbytes for key, life in lifetimes.items()})
    span = max([max_buffer - max_buffer % alignment, *sizes.values()])

    def plan_of(offsets: dict[Key, int]) -> MemoryPlan[Key]:
        ends = [0] * (max(offsets.values(), default=0) // span + 1)
        for key, offset in offsets.items():
            ends[offset // span] = max(ends[offset // span], offset % span + sizes[key])
        return MemoryPlan(offsets, span, tuple(ends), peak)

    rivals = _overlapping(lifetimes) if reuse else None
    if rivals is None:
        return plan_of(_by_size(lifetimes, sizes, span, reuse))
    floor, plans = _peak(lifetimes, sizes), []
    for order in _ORDERS:
        offsets: dict[Key, int] = {}
        for key, _ in sorted(lifetimes.items(), key=lambda item: order(item[1])):
            offset = 0
            for start, size in sorted((offsets[rival], sizes[rival]) for rival in rivals[key] if rival in offsets):
                if start - offset >= sizes[key]:
                    break
                offset = _uncut(max(offset, start + size), sizes[key], span)
            offsets[key] = offset
        plans.append(plan_of(offsets))
        if plans[-1].nbytes <= 1.02 * floor:
            break
    return min(plans, key=lambda plan: plan.nbytes)


def _uncut(offset: int, size: int, span: int) -> int:
    """The offset, or the start of the next buffer if the tensor would reach into that."""
    return offset if offset % span + size <= span else offset + -offset % span


def _by_size(lifetimes: Mapping[Key, Lifetime], sizes: Mapping[Key, int], span: int, reuse: bool) -> dict[Key, int]:
    """The offsets, in one sweep: a tensor takes the place of a dead one of its size, or a new place."""
    places: dict[int, list[tuple[int, int]]] = {}  # for each size, a heap of (last use, offset)
    offsets, end = {}, 0
    for key, life in sorted(lifetimes.items(), key=lambda item: item[1].first):
        taken = places.setdefault(sizes[key], [])
        if reuse and taken and taken[0][0] < life.first:
            offsets[key] = heapq.heappop(taken)[1]
        else:
            offsets[key] = _uncut(end, sizes[key], span)
            end = offsets[key] + sizes[key]
        heapq.heappush(taken, (life.last, offsets[key]))
    return offsets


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


def plan_scratch(
    buffers: Sequence[Storage], value_of: Callable[[int], int], reuse: bool = True, max_buffer: int = 1 << 62
) -> MemoryPlan[int]:
    """For an executable's scratch buffers, by their numbers. `value_of` turns a size into bytes."""
    scratch = ((number, each) for number, each in enumerate(buffers) if isinstance(each, Scratch))
    lifetimes = {number: Lifetime(each.first, each.last, value_of(each.nbytes)) for number, each in scratch}
    return plan_memory(lifetimes, ALIGNMENT, reuse, max_buffer)
