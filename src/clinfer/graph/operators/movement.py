"""Operators that pick elements by position. Axes are never negative."""

import math
from typing import Any

import numpy as np

from clinfer.errors import InputError
from clinfer.graph.dims import same
from clinfer.graph.operators.base import Kind, Operator, Signature, replaced, require, widened
from clinfer.graph.tensor import Array, Shape, Tensor

Pads = tuple[tuple[int, int], ...]
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def not_negative(pads: Pads) -> bool:
    return all(before >= 0 and after >= 0 for before, after in pads)


def checked_indices(indices: Array, extent: int) -> Array:
    """Negative indices count from the end."""
    wide = indices.astype(np.int64)
    outside = (indices < -extent) | (indices >= extent)
    if outside.any():
        raise InputError(f"index {indices[outside].flat[0]} is out of range for an axis of {extent}")
    return np.where(wide < 0, wide + extent, wide)


def _infer_reshape(x: Tensor, *, shape: Shape) -> Signature:
    fits = math.prod(shape) == x.size and all(extent >= 0 for extent in shape)
    require(fits, "shape {} cannot be reshaped to {}", x.shape, shape)
    return shape, x.dtype


def _infer_transpose(x: Tensor, *, order: Shape) -> Signature:
    require(sorted(order) == list(range(x.rank)), "{} is no order of the axes of shape {}", order, x.shape)
    return tuple(x.shape[axis] for axis in order), x.dtype


def _infer_broadcast(x: Tensor, *, shape: Shape) -> Signature:
    pairs = zip(x.shape, shape, strict=False)
    fits = len(shape) == x.rank and all(new >= 0 and (same(old, 1) or old in (new, 1)) for old, new in pairs)
    require(fits, "shape {} does not broadcast to {}", x.shape, shape)
    return shape, x.dtype


def _infer_slice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Signature:
    for extent, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        inside = count == 0 or (count > 0 and 0 <= start < extent and 0 <= start + (count - 1) * step < extent)
        require(inside, "the slice leaves shape {}", x.shape)
    return shape, x.dtype


def _slice(x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Array:
    cuts = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return x[cuts][tuple(map(slice, shape))]


def _infer_pad(x: Tensor, value: Tensor, *, pads: Pads, mode: str) -> Signature:
    require(mode in PAD_MODES, "there is no padding mode {!r}", mode)
    require(value.size == 1 and value.dtype == x.dtype, "the padding must be one {}", x.dtype)
    require(len(pads) == x.rank and not_negative(pads), "pads {} do not fit {}", pads, x.shape)
    shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, pads, strict=True))
    require(mode == "constant" or x.size or 0 in shape, "an empty tensor has no edge to repeat")
    return shape, x.dtype


def _pad(x: Array, value: Array, *, pads: Pads, mode: Any) -> Any:
    return np.pad(x, pads, constant_values=value.ravel()[0]) if mode == "constant" else np.pad(x, pads, mode)


def _infer_concat(*parts: Tensor, axis: int) -> Signature:
    first = parts[0]
    for part in parts:
        fits = part.rank == first.rank and replaced(part.shape, axis) == replaced(first.shape, axis)
        require(fits and part.dtype == first.dtype, "{} and {} cannot be joined on axis {}", first, part, axis)
    return replaced(first.shape, axis, sum(part.shape[axis] for part in parts)), first.dtype


def _infer_gather(x: Tensor, indices: Tensor, *, axis: int) -> Signature:
    require(indices.dtype.kind in "iu", "its indices are {}", indices.dtype)
    require(x.shape[axis] or not indices.size, "it gathers from an empty axis")
    return replaced(x.shape, axis, *indices.shape), x.dtype


def _gather(x: Array, indices: Array, *, axis: int) -> Any:
    return np.take(x, checked_indices(indices, x.shape[axis]), axis)


def _infer_gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Signature:
    _infer_gather(x, indices, axis=axis)
    require(indices.rank == x.rank, "indices {} do not fit shape {}", indices.shape, x.shape)
    others = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True)
    require(all(used <= extent for used, extent in others), "indices {} exceed shape {}", indices.shape, x.shape)
    return indices.shape, x.dtype


def _gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    used = x[tuple(map(slice, replaced(indices.shape, axis, x.shape[axis])))]
    return np.take_along_axis(used, checked_indices(indices, x.shape[axis]), axis)


def _infer_resample(x: Tensor, indices: Tensor, weights: Tensor, *, axis: int) -> Signature:
    require(indices.rank == 2 and indices.shape == weights.shape, "its tables must both be [outputs, taps]")
    require(indices.dtype == np.int32, "its indices must be int32")
    require(x.dtype.kind == weights.dtype.kind != "b", "it does not take {}", x.dtype)
    return replaced(x.shape, axis, indices.shape[0]), x.dtype


def _resample(x: Array, indices: Array, weights: Array, *, axis: int) -> Any:
    taps = np.take(widened(x), indices, axis)
    return (taps * weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))).sum(axis + 1)


VIEWS = ("reshape", "transpose", "slice", "broadcast")
"""The operators that only give their input's elements other indices."""

OPERATORS: dict[str, Operator] = {
    "reshape": Operator(Kind.MOVEMENT, _infer_reshape, lambda x, *, shape: x.reshape(shape)),
    "transpose": Operator(Kind.MOVEMENT, _infer_transpose, lambda x, *, order: x.transpose(order)),
    "broadcast": Operator(Kind.MOVEMENT, _infer_broadcast, lambda x, *, shape: np.broadcast_to(x, shape)),
    "slice": Operator(Kind.MOVEMENT, _infer_slice, _slice),
    "pad": Operator(Kind.MOVEMENT, _infer_pad, _pad),
    "concat": Operator(Kind.MOVEMENT, _infer_concat, lambda *parts, axis: np.concatenate(parts, axis)),
    "gather": Operator(Kind.MOVEMENT, _infer_gather, _gather),
    "gather_elements": Operator(Kind.MOVEMENT, _infer_gather_elements, _gather_elements),
    # out[i] = Σ weights[i, t] · x[indices[i, t]] along one axis: every interpolating resize is made of these.
    "resample": Operator(Kind.MOVEMENT, _infer_resample, _resample),
    # These two stand for constants that depend on free dimensions. Their operand only gives the type.
    "iota": Operator(
        Kind.MOVEMENT, lambda like, *, shape: (shape, like.dtype), lambda like, *, shape: np.arange(*shape)
    ),
    "dims": Operator(
        Kind.MOVEMENT,
        lambda like, *, shape, values: (shape, like.dtype),
        lambda like, *, shape, values: np.array(values, like.dtype).reshape(shape),
    ),
}
