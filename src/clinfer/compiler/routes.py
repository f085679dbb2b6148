"""The way by which a kernel's result reaches a tensor that is only a concatenation or a view of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Container
from typing import NamedTuple

from clinfer.graph import Shape, Tensor
from clinfer.graph.dims import is_symbolic
from clinfer.graph.operators.base import replaced
from clinfer.kernels.moves import Move

MOST_PARTS = 8
"""The kernels that store the parts differ in their offsets, so those of a long list could no longer share code."""
MOST_MOVES = 16
MOST_COPIES = 8
"""Of one element, by broadcasts: enough to double each side of a volume."""


class Route(NamedTuple):
    """The moves that take the elements of `source` to their places in `target`. With none, the two are one."""

    source: Tensor
    moves: tuple[Move, ...]
    target: Tensor

    def then(self, onward: Route) -> Route:
        moves, more = self.moves, onward.moves
        if moves and more and moves[-1].op == more[0].op == "insert":
            starts = tuple(map(operator.add, moves[-1].numbers, more[0].numbers))
            moves, more = moves[:-1], (more[0]._replace(numbers=starts), *more[1:])
        return Route(self.source, (*moves, *more), onward.target)

    @property
    def stages(self) -> list[tuple[Shape, Move]]:
        """Each move, after the shape that it starts from."""
        return list(zip((self.source.shape, *(each.shape for each in self.moves)), self.moves, strict=False))

    @property
    def copies(self) -> int:
        """How many times each element is stored, at most."""
        broadcasts = (zip(old, move.shape, strict=True) for old, move in self.stages if move.op == "broadcast")
        return math.prod(new for axes in broadcasts for old, new in axes if old != new)

    @property
    def is_short(self) -> bool:
        """Whether a kernel can afford the code for it."""
        return len(self.moves) <= MOST_MOVES and not is_symbolic(self.copies) and self.copies <= MOST_COPIES

    @property
    def keeps_vectors(self) -> bool:
        """Whether no transpose takes the innermost axis away."""
        transposes = ((old, move.numbers) for old, move in self.stages if move.op == "transpose")
        orders = ([axis for axis in order if old[axis] != 1] for old, order in transposes)
        return all(order[-1] == max(order) for order in orders if order)


def routes_to(tensor: Tensor, inside: Container[Tensor]) -> list[Route] | None:
    """From the tensors in memory that it is made of, if the nodes `inside` only move them, in ways that stores can."""
    found, waiting = [], [Route(tensor, (), tensor)]
    while waiting:
        route = waiting.pop()
        if not route.is_short:
            return None
        if route.source not in inside:
            found.append(route)
        elif steps := _steps_to(route.source):
            waiting += [each.then(route) for each in reversed(steps)]
        else:
            return None
    return found


def _steps_to(node: Tensor) -> list[Route]:
    """One from each of its inputs, or none."""
    if node.dtype.itemsize > 4:  # Some devices store these as two words.
        return []
    if node.op == "concat" and len(node.inputs) <= MOST_PARTS:
        steps, axis, start = [], node.attrs["axis"], 0
        for part in node.inputs:
            steps.append(Route(part, (Move("insert", node.shape, replaced((0,) * node.rank, axis, start)),), node))
            start += part.shape[axis]
        return steps
    if node.op in ("reshape", "transpose", "broadcast") or (node.op == "slice" and {*node.attrs["steps"]} == {1}):
        numbers = node.attrs.get("order", node.attrs.get("starts", ()))
        return [Route(node.inputs[0], (Move(node.op, node.shape, numbers),), node)]
    return []
