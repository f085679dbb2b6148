"""What one kernel computes, as plain data. It holds no name from the model, so none can reach the source."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from clinfer.graph.operators.movement import VIEWS
from clinfer.kernels.varying import Size, Varying, product

_BOUNDS = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-(2**15), 2**15 - 1)}
_UNBOUNDED = (-math.inf, math.inf)
_MAY_VARY = frozenset({"starts", "pads", "count", "value"})


class Step(NamedTuple):
    """An operator of the graph's vocabulary, or a leaf: "input", "weights" (a constant) or "literal".

    Each element of a `member` is computed once, at the position where the template has got to. Any other step is an
    expression, computed wherever it is read.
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
        return [number for number, step in enumerate(self.steps) if step.op in ("input", "weights")]

    def is_half(self, number: int) -> bool:
        """Whether a step draws on memory in half precision, so that rounding it to half loses nothing more."""
        step = self.steps[number]
        if step.op in ("input", "weights"):
            return bool(step.attr("stored") == "float16")
        return "large" not in dict(step.attrs) and any(map(self.is_half, step.inputs))

    def bounds(self, number: int) -> tuple[float, float]:
        """Of an integer step's values. Infinite unless they come from 16 bits or fewer."""
        step = self.steps[number]
        if step.op in ("input", "weights"):
            return _BOUNDS.get(step.attr("stored"), _UNBOUNDED)
        if step.op == "literal":
            return _UNBOUNDED if isinstance(step.attr("value"), Varying) else (step.attr("value"),) * 2
        if step.op in ("add", "sub") and step.dtype == "int32":
            (low, high), (least, most) = map(self.bounds, step.inputs)
            return (low + least, high + most) if step.op == "add" else (low - most, high - least)
        keeps = step.op in VIEWS or (step.op, step.dtype) == ("cast", "int32")
        return self.bounds(step.inputs[0]) if keeps else _UNBOUNDED

    def fits(self, number: int, dtype: str) -> bool:
        (low, high), (least, most) = self.bounds(number), _BOUNDS[dtype]
        return least <= low and high <= most

    def outline(self) -> object:
        """All but the numbers that may vary: computations with one outline can share a program."""
        steps = tuple(
            (step.op, step.inputs, len(step.shape), step.dtype, step.member, *_fixed_attrs(step)) for step in self.steps
        )
        # Attention's tiles are sized by the features of a head, so those cannot be arguments.
        features = (self.operands[0].shape[-1], self.main.shape[-1]) if self.main.op == "attention" else ()
        return steps, self.anchor, self.outputs, features

    def generalised(self, earlier: Sequence[Computation]) -> Computation:
        """This computation, with every number that differs in an earlier one of its outline made a `Varying`."""
        steps = []
        for versions in zip(self.steps, *(each.steps for each in earlier), strict=True):
            step = versions[0]
            attrs = tuple(
                (name, _merged([each.attr(name) for each in versions]) if name in _MAY_VARY else value)
                for name, value in step.attrs
            )
            steps.append(step._replace(attrs=attrs, shape=_merged([each.shape for each in versions])))
        return self._replace(steps=tuple(steps))


def _fixed_attrs(step: Step) -> list[tuple[str, Any]]:
    return [pair for pair in step.attrs if pair[0] not in _MAY_VARY]


def _merged(versions: Sequence[Any]) -> Any:
    if all(each == versions[0] for each in versions):
        return versions[0]
    return (
        tuple(map(_merged, zip(*versions, strict=True))) if isinstance(versions[0], tuple) else Varying(tuple(versions))
    )
