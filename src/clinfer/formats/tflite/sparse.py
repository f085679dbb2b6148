"""Tensors that store only some of their elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from clinfer.formats.tflite.fields import vector
from clinfer.graph import Array, Shape
from clinfer.graph.operators.base import require

_INDEX_TABLES = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


def sparse_places(sparsity: Any, shape: Shape, stored_count: int) -> Array:
    """Where each stored value goes in the flattened tensor. Each level of the traversal is dense or compressed."""
    order, blocked_axes = vector(sparsity, "TraversalOrder"), vector(sparsity, "BlockMap")
    fits = sorted(order) == list(range(len(shape) + len(blocked_axes))) and len(order) == sparsity.DimMetadataLength()
    require(fits and len(set(blocked_axes)) == len(blocked_axes), "its sparse layout does not fit shape {}", shape)
    levels = [sparsity.DimMetadata(level) for level in range(len(order))]
    extents, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for inner, axis in enumerate(blocked_axes, len(shape)):
        block = levels[order.index(inner)].DenseSize()
        require(0 <= axis < len(shape) and block > 0 and shape[axis] % block == 0, "its blocks do not fit {}", shape)
        extents.append(block)
        steps.append(steps[axis])
        extents[axis] //= block
        steps[axis] *= block

    places = np.zeros(1, np.int64)
    for depth, (axis, level) in enumerate(zip(order, levels, strict=True)):
        if level.Format() == tflite.DimensionType.DENSE:
            require(len(places) * extents[axis] <= _room(levels[depth:], stored_count), "its sparse data is cut short")
            places = (places[:, None] + np.arange(extents[axis]) * steps[axis]).ravel()
            continue
        segments, indices = _segments(level), _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
        fits = len(segments) == len(places) + 1 and segments[0] == 0 and segments[-1] == len(indices)
        require(fits and (np.diff(segments) >= 0).all(), "its sparse segments are inconsistent")
        require(((indices >= 0) & (indices < extents[axis])).all(), "its sparse indices are out of range")
        places = np.repeat(places, np.diff(segments)) + indices * steps[axis]
    return places


def _room(levels: Sequence[Any], stored_count: int) -> int:
    """The most entries that the file has data for, at the first of these levels."""
    compressed = (level for level in levels if level.Format() != tflite.DimensionType.DENSE)
    return next((len(_segments(level)) for level in compressed), stored_count)


def _segments(level: Any) -> Array:
    return _index_vector(level.ArraySegmentsType(), level.ArraySegments())


def _index_vector(kind: int, union: Any) -> Array:
    require(kind in _INDEX_TABLES and union is not None, "its sparse indices are missing")
    table = _INDEX_TABLES[kind]()
    table.Init(union.Bytes, union.Pos)
    return np.array(vector(table, "Values"), np.int64)
