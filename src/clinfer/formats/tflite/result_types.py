"""Operators whose result's type LiteRT works out itself, so that a file may leave it at the schema's default."""

from collections.abc import Sequence

import numpy as np

from clinfer.formats.tflite.structure import Slot
from clinfer.graph import DType

_AS_INPUT = {
    *("ADD", "SUB", "DIV", "FLOOR_DIV", "FLOOR_MOD", "POW", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "PRELU", "EXP"),
    *("LOGICAL_AND", "LOGICAL_OR", "BITWISE_XOR", "RIGHT_SHIFT", "ZEROS_LIKE", "RANGE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
_FIXED = {
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), np.dtype(bool)),
    **dict.fromkeys(("RANK", "BUCKETIZE"), np.dtype(np.int32)),
}


def overriding_type(name: str, inputs: Sequence[Slot | None], result: Slot) -> DType | None:
    """The type of a result that is declared as float32 and is not."""
    if result.dtype != np.float32 or result.is_complex or result.unsupported:
        return None
    if name in _AS_INPUT and inputs and inputs[0] and inputs[0].dtype.kind in "iub":
        return inputs[0].dtype
    return _FIXED.get(name)
