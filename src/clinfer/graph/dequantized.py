"""Constants that remember the integers from which they were scaled, so that a product can multiply those."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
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

    def follow(self, op: str, attrs: Mapping[str, Any], shape: Shape) -> Dequantized | None:
        """An operator's result, if it is a transpose, or a reshape that leaves the scales' axis whole."""
        axis = self.axis
        if op not in ("reshape", "transpose"):
            return None
        if axis is not None and op == "transpose":
            axis = attrs["order"].index(axis)
        elif axis is not None:
            place = math.prod(self.shape[:axis]), self.shape[axis]
            axis = next((at for at, extent in enumerate(shape) if (math.prod(shape[:at]), extent) == place), None)
            if axis is None:
                return None
        dtype = self.steps.dtype
        steps = Constant(shape, dtype, functools.partial(compute, op, attrs, dtype), (self.steps,), (op, attrs))
        return Dequantized(steps, self.scales, axis)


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
