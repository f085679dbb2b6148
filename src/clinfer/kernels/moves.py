"""Data movement on the side of the store: where each element of a result goes in another tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from clinfer.kernels.index import Index, Position, flatten, reshaped
from clinfer.kernels.sizes import Size
from clinfer.kernels.values import Memory, Value, lanes_of

if TYPE_CHECKING:
    from clinfer.kernels.scope import Scope


class Move(NamedTuple):
    """A "reshape", "transpose", "broadcast" or "slice" without gaps, or an "insert" into a larger tensor.

    `shape` is that of its result. `numbers` are the order of a transpose, or the starts of a slice or an insert.
    """

    op: str
    shape: tuple[Size, ...]
    numbers: tuple[Size, ...] = ()


def store_moved(
    scope: Scope, memory: Memory, moves: Sequence[Move], shape: Sequence[Size], position: Position, value: Value
) -> None:
    """Stores the element at a position of `shape` at each place that the moves take it to, which may be none."""
    places, whole = _places(scope, moves, shape, position), scope.named(value.spread(scope.lanes))
    if places is None:
        for lane, text in enumerate(lanes_of(whole)):
            place = tuple(at.with_lane(Index(lane)) for at in position)
            store_moved(single := scope.inner(1), memory, moves, shape, place, Value(text, value.scalar))
            scope.lines += single.lines
        return
    for tests, offset in places:
        scope.lines += [f"if ({' & '.join(tests)}) {{"] * bool(tests)
        scope.store(memory, offset, whole if offset.has_lane else value)
        scope.lines += ["}"] * bool(tests)


def _places(
    scope: Scope, moves: Sequence[Move], shape: Sequence[Size], position: Position
) -> list[tuple[list[str], Index]] | None:
    """Each offset, after the conditions for the element to get there. None if a slice may cut through a vector."""
    places: list[tuple[list[str], Position]] = [([], position)]
    for move in moves:
        before, places = places, []
        for tests, place in before:
            if move.op != "slice":
                places += [(tests, each) for each in _moved(move, shape, place)]
                continue
            cuts = zip(place, move.numbers, move.shape, strict=True)
            axes = [found for at, start, extent in cuts if (found := scope.inside(at - start, extent))]
            if len(axes) < len(place):
                return None
            places.append((tests + [test for more, _ in axes for test in more], tuple(at for _, at in axes)))
        shape = move.shape
    return [(tests, flatten(place, shape)) for tests, place in places]


def _moved(move: Move, shape: Sequence[Size], position: Position) -> list[Position]:
    if move.op == "broadcast":
        axes = zip(position, shape, move.shape, strict=True)
        return list(itertools.product(*([at] if old == new else map(Index, range(new)) for at, old, new in axes)))
    if move.op == "insert":
        return [tuple(at + start for at, start in zip(position, move.numbers, strict=True))]
    if move.op == "transpose":
        return [tuple(position[axis] for axis in move.numbers)]
    return [reshaped(position, shape, move.shape)]
