"""Layers that both file formats have, composed of the vocabulary's operators. Fusion makes each one kernel again."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from clinfer.graph.builder import Builder, normal_axis
from clinfer.graph.dims import is_symbolic, same, whole
from clinfer.graph.operators.base import replaced, require
from clinfer.graph.tensor import DType, Tensor


def relu(b: Builder, x: Tensor) -> Tensor:
    return b.apply("max", x, 0)


def leaky_relu(b: Builder, x: Tensor, slope: Tensor | float) -> Tensor:
    return b.where(b.apply("less", x, 0), b.mul(x, slope), x)


def elu(b: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return b.where(b.apply("less", x, 0), b.mul(b.apply("expm1", x), alpha), x)


def hard_sigmoid(b: Builder, x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    return b.clip(b.add(b.mul(x, slope), offset), 0, 1)


def gelu(b: Builder, x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        cubic = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715), 1))
        curve = b.apply("tanh", b.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b.apply("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))


def mean(b: Builder, x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
    axes = {normal_axis(axis, x.rank) for axis in axes}
    wide = b.cast(x, np.float32) if x.dtype == np.float16 else x
    total = b.div(b.reduce(wide, "sum", axes), math.prod(x.shape[axis] for axis in axes))
    result = b.cast(total, x.dtype)
    return result if keep else b.reshape(result, (n for axis, n in enumerate(x.shape) if axis not in axes))


def standardize(b: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """(x − mean) / √(variance + epsilon): the heart of layer, instance and group norm."""
    wide = b.cast(x, np.promote_types(x.dtype, np.float32))
    centred = b.sub(wide, mean(b, wide, axes))
    variance = mean(b, b.mul(centred, centred), axes)
    return b.cast(b.mul(centred, b.apply("rsqrt", b.add(variance, epsilon))), x.dtype)


def log_softmax(b: Builder, x: Tensor, axis: int) -> Tensor:
    shifted = b.sub(x, b.reduce(x, "max", [axis]))
    return b.sub(shifted, b.apply("log", b.reduce(b.apply("exp", shifted), "sum", [axis])))


def arg_extreme(b: Builder, x: Tensor, combiner: str, axis: int, last: bool = False) -> Tensor:
    """Where the first (or last) "max" or "min" is, as int32, with the axis kept."""
    hit = b.apply("equal", x, b.reduce(x, combiner, [axis]))
    if x.dtype.kind == "f":
        hit = b.apply("or", hit, b.apply("isnan", x))
    places = b.where(hit, b.arange(x.shape[axis], axis, x.rank), -1 if last else 2**31 - 1)
    return b.reduce(places, "max" if last else "min", [axis])


def running(b: Builder, x: Tensor, combiner: str, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """The cumulative "sum" or "prod"."""
    axis = normal_axis(axis, x.rank)
    step = -1 if reverse else 1
    x = b.slice_axis(x, axis, None, None, step)
    if exclusive and x.size:
        longer = b.pad(x, [(int(each == axis), 0) for each in range(x.rank)], int(combiner == "prod"))
        x = b.slice_axis(longer, axis, 0, -1)
    return b.slice_axis(b.scan(x, combiner, axis), axis, None, None, step)


def are_whole(*numbers: float) -> bool:
    return all(is_symbolic(each) or float(each).is_integer() for each in numbers)


def counting(b: Builder, start: int, limit: int, step: int, dtype: DType) -> Tensor:
    """Python's `range`, of whole numbers that may be formulas."""
    start, limit, step = whole(start), whole(limit), whole(step)
    require(step, "it cannot count by 0")
    steps = b.cast(b.arange(max(-((start - limit) // step), 0)), dtype)
    steps = steps if same(step, 1) else b.mul(steps, step)
    return steps if same(start, 0) else b.add(steps, start)


def insert_axis(b: Builder, x: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, x.rank + 1)
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(b: Builder, parts: Iterable[Tensor], axis: int) -> Tensor:
    return b.concat([insert_axis(b, part, axis) for part in parts], axis)


def pieces(b: Builder, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    fits = sum(sizes) == x.shape[normal_axis(axis, x.rank)] and all(size >= 0 for size in sizes)
    require(fits, "pieces of {} do not make up axis {} of shape {}", sizes, axis, x.shape)
    return [b.slice_axis(x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def tile(b: Builder, x: Tensor, repeats: Sequence[int]) -> Tensor:
    require(len(repeats) == x.rank, "repeats {} do not fit shape {}", repeats, x.shape)
    pairs = list(zip(map(whole, repeats), x.shape, strict=True))
    spread = b.reshape(x, (n for extent in x.shape for n in (1, extent)))
    return b.reshape(b.broadcast(spread, (n for pair in pairs for n in pair)), map(math.prod, pairs))


def repeat(b: Builder, x: Tensor, count: int, axis: int) -> Tensor:
    """Each element `count` times in a row."""
    spread = b.broadcast(insert_axis(b, x, axis + 1), replaced(x.shape, axis, x.shape[axis], count))
    return b.reshape(spread, replaced(x.shape, axis, x.shape[axis] * count))


def look_up(b: Builder, table: Tensor, indices: Tensor) -> Tensor:
    """Rows of a table. A negative index is an error, where `gather` would count it from the end."""
    return b.gather(table, b.where(b.apply("less", indices, 0), table.shape[0], indices), 0)


def checked_below(b: Builder, numbers: Tensor, count: int) -> Tensor:
    """Whole numbers from data as int32. One outside [0, count) is an error, since each is gathered from a table."""
    return look_up(b, b.arange(count), b.cast(numbers, np.int64))


def reverse_sequences(b: Builder, x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    steps = b.arange(x.shape[normal_axis(time_axis, x.rank)], time_axis, x.rank)
    ends = b.along(checked_below(b, lengths, steps.size + 1), batch_axis, x.rank)
    places = b.where(b.apply("less", steps, ends), b.sub(b.sub(ends, 1), steps), steps)
    return b.gather_elements(x, b.broadcast(places, x.shape), time_axis)


def _flat_indices(b: Builder, indices: Tensor, extents: Sequence[int]) -> Tensor:
    """Coordinates along the last axis of `indices` as one number. Gathering each from a table checks its range."""
    require(math.prod(extents) < 2**31, "axes of {} are beyond 32-bit indexing", extents)
    flat = b.full(indices.shape[:-1], 0, np.int32)
    for axis, extent in enumerate(extents):
        table = b.mul(b.arange(extent), b.scalar(math.prod(extents[axis + 1 :]), np.int32))
        term = b.gather(table, b.reshape(b.slice_axis(indices, -1, axis, axis + 1), flat.shape), 0)
        flat = b.add(flat, term) if axis else term
    return flat


def gather_nd(b: Builder, x: Tensor, indices: Tensor, batch_axes: int = 0) -> Tensor:
    require(indices.rank > batch_axes and batch_axes + indices.shape[-1] <= x.rank, "{} cannot index {}", indices, x)
    indexed = batch_axes + indices.shape[-1]
    flat = _flat_indices(b, indices, x.shape[batch_axes:indexed])
    if batch_axes:
        require(math.prod(x.shape[:indexed]) < 2**31, "axes of {} are beyond 32-bit indexing", x.shape[:indexed])
        stride = b.scalar(math.prod(x.shape[batch_axes:indexed]), np.int32)
        starts = b.mul(b.arange(math.prod(x.shape[:batch_axes])), stride)
        flat = b.add(flat, b.reshape(starts, x.shape[:batch_axes] + (1,) * (flat.rank - batch_axes)))
    return b.gather(b.reshape(x, (math.prod(x.shape[:indexed]), *x.shape[indexed:])), flat, 0)


def scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, combiner: str = "last") -> Tensor:
    require(indices.rank and indices.shape[-1] <= x.rank, "{} cannot index {}", indices, x)
    indexed = indices.shape[-1]
    flat = _flat_indices(b, indices, x.shape[:indexed])
    shape = (flat.size, math.prod(x.shape[indexed:]))
    rows = b.reshape(x, (math.prod(x.shape[:indexed]), shape[1]))
    places = b.broadcast(b.reshape(flat, (flat.size, 1)), shape)
    return b.reshape(b.scatter(rows, places, b.reshape(updates, shape), 0, combiner), x.shape)
