"""Constants that remember the integers from which they were scaled, so that a product can multiply those."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.graph.constant import Constant
from clinfer.graph.operators import compute
from clinfer.graph.packed import Packed
from clinfer.graph.tensor import Array, Shape

_SINGLE = np.dtype(np.float32)


class Dequantized(Constant):
    """The floats `steps` × `scales`. There is one scale for each index along `axis`, or without an axis just one.

    The steps are integers that count from the zero point.
    """

    __slots__ = ("axis", "scales", "steps")

    def __init__(self, steps: Constant, scales: Constant, axis: int | None) -> None:
        along = tuple(extent if at == axis else 1 for at, extent in enumerate(steps.shape))

        def scaled(whole: Array, factors: Array) -> Array:
            with np.errstate(all="ignore"):
                return whole.astype(_SINGLE) * factors.reshape(along)

        super().__init__(steps.shape, _SINGLE, scaled, (steps, scales), ("dequantized", axis))
        self.steps, self.scales, self.axis = steps, scales, axis

    def follow(self, op: str, others: Sequence[Constant], attrs: Mapping[str, Any], shape: Shape) -> Dequantized | None:
        """An operator's result, if it only moves the steps or adds zeros, and the scales still lie along one axis."""
        axis, scales, dtype = self.axis, self.scales, self.steps.dtype
        if op not in ("reshape", "transpose", "slice", "pad") or any(each.array().any() for each in others):
            return None
        if axis is None:
            pass
        elif op == "transpose":
            axis = attrs["order"].index(axis)
        elif op == "reshape":
            if not (found := self._reshaped_scales(axis, shape)):
                return None
            axis, scales = found
        elif shape[axis] != self.shape[axis] or (op == "slice" and attrs["steps"][axis] != 1):
            return None
        sources = self.steps, *(Constant.of(np.zeros((), dtype)) for _ in others)
        steps = Constant(shape, dtype, functools.partial(compute, op, attrs, dtype), sources, (op, attrs))
        return Dequantized(steps, scales, axis)

    def _reshaped_scales(self, axis: int, shape: Shape) -> tuple[int, Constant] | None:
        """The new axis that has all of the old one in it, if any, and the scales repeated along it."""
        start, end = math.prod(self.shape[:axis]), math.prod(self.shape[: axis + 1])
        for at, extent in enumerate(shape):
            before = math.prod(shape[:at])
            if start % before == 0 and before * extent % end == 0:
                outer, inner = start // before, before * extent // end
                recipe = functools.partial(_repeated, outer, inner)
                return at, Constant((extent,), _SINGLE, recipe, (self.scales,), ("repeated", outer, inner))
        return None


def _repeated(outer: int, inner: int, scales: Array) -> Array:
    return np.tile(np.repeat(scales, inner), outer)


def as_dequantized(constant: Constant | None) -> Dequantized | None:
    """Packed weights count too, if they have 8 bits and one scale for each column."""
    if not isinstance(constant, Packed):
        return constant if isinstance(constant, Dequantized) else None
    form = constant.matrix.format
    if form.bits != 8 or form.blocks != 1 or form.zeros == "float32" or constant.columns_axis is None:
        return None
    codes, scales, *zeros = constant.matrix.parts
    if constant.dtype != _SINGLE or scales.dtype != _SINGLE:
        return None

    def centred(rows: Array, zero: Array | int = form.offset) -> Array:
        steps = np.subtract(rows[:, : form.depth], zero, dtype=np.int16)
        return (steps if constant.transposed else steps.T).reshape(constant.shape)

    recipe = ("steps", form, constant.transposed, constant.shape)
    steps = Constant(constant.shape, np.dtype(np.int16), centred, (codes, *zeros), recipe)
    factors = scales.array()
    if (factors == factors.flat[0]).all():
        return Dequantized(steps, Constant.of(factors[0]), None)
    return Dequantized(steps, scales, constant.columns_axis)
