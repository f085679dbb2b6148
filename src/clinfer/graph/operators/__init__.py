"""The operator vocabulary: each operator's shape rule and its meaning in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.graph.operators import (
    attention,
    cache,
    contraction,
    control,
    elementwise,
    frames,
    line,
    movement,
    reduction,
    tiles,
)
from clinfer.graph.operators.base import Kind, Operator
from clinfer.graph.tensor import Array, DType

__all__ = ["OPERATORS", "Kind", "compute"]

OPERATORS: dict[str, Operator] = {
    **elementwise.OPERATORS,
    **movement.OPERATORS,
    **reduction.OPERATORS,
    **contraction.OPERATORS,
    **tiles.OPERATORS,
    **attention.OPERATORS,
    **line.OPERATORS,
    **cache.OPERATORS,
    **frames.OPERATORS,
    **control.OPERATORS,
}


def compute(op: str, attrs: Mapping[str, Any], dtype: DType, *arrays: Array) -> Array:
    """One operator on the host. As on a device, overflow and invalid values pass without a warning."""
    with np.errstate(all="ignore"):
        return np.asarray(OPERATORS[op].compute(*arrays, **attrs), dtype)
