"""What one kernel computes, as plain data. It holds no name from the model, so none can reach the source."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from clinfer.graph.operators.movement import VIEWS
from clinfer.kernels.sizes import Size, product

_BOUNDS = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-(2**15), 2**15 - 1)}
_IN_MEMORY = ("input", "weights", "packed")
_WIDENINGS = (("float16", "float32"), ("int8", "int32"), ("uint8", "int32"))
_UNBOUNDED = (-math.inf, math.inf)


class Step(NamedTuple):
    """An operator of the graph's vocabulary, or a leaf: "input", "weights" (a constant), "packed" or "literal".

    Packed weights have a `format`, and are `transposed` or `coarse` as in `graph/packed.py`.

    Each element of a `member` is computed once, at the position where the template has got to. Any other step is an
    expression, computed wherever it is read. An output that is a "copy" with `moves` is stored into a tensor of another
    shape (`moves.py`).
    """

    op: str
    inputs: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]
    shape: tuple[Size, ...]
    dtype: str
    member: bool = False

    def attr(self, name: str) -> Any:
        return dict(self.attrs)[name]

    @property
    def size(self) -> Size:
        return product(self.shape)


class Computation(NamedTuple):
    """Steps, producers first. The anchor decides the template. Each output is a step and the type it is stored as."""

    steps: tuple[Step, ...]
    anchor: int
    outputs: tuple[tuple[int, str], ...]

    @property
    def main(self) -> Step:
        return self.steps[self.anchor]

    @property
    def operands(self) -> list[Step]:
        return [self.steps[source] for source in self.main.inputs]

    @property
    def buffers(self) -> list[int]:
        """The steps that are read from memory, in the order of the kernel's arguments."""
        return [number for number, step in enumerate(self.steps) if step.op in _IN_MEMORY]

    def is_half(self, number: int) -> bool:
        """Whether a step draws on memory in half precision, so that rounding it to half loses nothing more."""
        step = self.steps[number]
        if step.op in _IN_MEMORY:
            return bool(step.attr("stored") == "float16")
        return "large" not in dict(step.attrs) and any(map(self.is_half, step.inputs))

    def memory_behind(self, number: int) -> int | None:
        """The input or weights, if any, of which a step is only a view, perhaps with halves or bytes widened."""
        step = self.steps[number]
        widens = step.op == "cast" and (self.steps[step.inputs[0]].dtype, step.dtype) in _WIDENINGS
        if widens or step.op in VIEWS:
            return self.memory_behind(step.inputs[0])
        return number if step.op in ("input", "weights") else None

    def bounds(self, number: int) -> tuple[float, float]:
        """Of an integer step's values. Infinite unless they come from 16 bits or fewer."""
        step = self.steps[number]
        if step.op in ("input", "weights"):
            return _BOUNDS.get(step.attr("stored"), _UNBOUNDED)
        if step.op == "literal":
            return (step.attr("value"),) * 2
        if step.op in ("add", "sub") and step.dtype == "int32":
            (low, high), (least, most) = map(self.bounds, step.inputs)
            return (low + least, high + most) if step.op == "add" else (low - most, high - least)
        keeps = step.op in VIEWS or (step.op, step.dtype) == ("cast", "int32")
        return self.bounds(step.inputs[0]) if keeps else _UNBOUNDED

    def fits(self, number: int, dtype: str) -> bool:
        (low, high), (least, most) = self.bounds(number), _BOUNDS[dtype]
        return least <= low and high <= most
