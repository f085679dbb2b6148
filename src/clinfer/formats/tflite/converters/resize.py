"""Resizing pictures, and sampling them at given points."""

import functools

import numpy as np

from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import divide_rounded
from clinfer.graph import Builder, Tensor, compose
from clinfer.graph.dims import exact_quotient, same
from clinfer.graph.limits import MAX_TABLE, checked_shape, within
from clinfer.graph.operators.base import require
from clinfer.graph.sampling import taps_around, weighted_corners

_FRACTION_BITS = 10


def _extents(node: OperatorView) -> list[tuple[int, int, int]]:
    """Each spatial axis, with its old and new extent."""
    shape, size = node[0].shape, node.shape(1)
    require(len(shape) == 4 and len(size) == 2 and all((*size, *shape[1:3])), "it cannot resize {} to {}", shape, size)
    within(2 * sum(size), MAX_TABLE, "the taps of its filter")
    checked_shape((shape[0], *size, shape[3]))
    return [(axis, shape[axis], size[axis - 1]) for axis in (1, 2)]


def _spans(node: OperatorView, old: int, new: int, dtype: type) -> tuple[Tensor, Tensor]:
    """The lengths that are laid over each other."""
    b = node.b
    source, target = b.scalar(old, dtype), b.scalar(new, dtype)
    if not node.option("AlignCorners"):
        return source, target
    less = b.cast(b.apply("less", 1, target), dtype)
    return b.sub(source, less), b.sub(target, less)


def _centres(node: OperatorView, old: int, new: int) -> Tensor:
    """In single precision, since the nearest neighbour of a tie depends on it."""
    b = node.b
    steps = b.add(b.cast(b.arange(new), np.float32), 0.5 if node.option("HalfPixelCenters") else 0)
    return b.mul(steps, b.div(*_spans(node, old, new, np.float32)))


def _inside(b: Builder, places: Tensor, extent: int) -> Tensor:
    return b.clip(b.cast(places, np.int32), 0, b.scalar(extent - 1, np.int32))


def _nearest(node: OperatorView) -> Tensor:
    b, x, corners = node.b, node[0], node.option("AlignCorners")
    for axis, old, new in _extents(node):
        factor = exact_quotient(new, old)
        if factor is not None and not corners and any(same(factor, 2**power) for power in range(8)):
            x = compose.repeat(b, x, factor, axis)
        else:
            places = b.apply("round_away" if corners else "floor", _centres(node, old, new))
            x = b.gather(x, _inside(b, places, old), axis)
    return x


def _bilinear(node: OperatorView) -> Tensor:
    if node[0].dtype.kind == "i":
        return _bilinear_fixed_point(node)
    b = node.b
    x = node[0] if node[0].dtype.kind == "f" else b.cast(node[0], np.float32)
    sides = b.constant([[0, 1]], np.float32)
    for axis, old, new in _extents(node):
        places = b.along(b.sub(_centres(node, old, new), 0.5 if node.option("HalfPixelCenters") else 0), 0, 2)
        below = b.apply("floor", places)
        share = b.sub(places, below)
        weights = b.where(b.apply("equal", sides, 0), b.sub(1, share), share)
        x = b.resample(x, _inside(b, b.add(below, sides), old), weights, axis)
    return x if x.dtype == node[0].dtype else b.cast(b.add(x, 0.5), node[0].dtype)


def _bilinear_fixed_point(node: OperatorView) -> Tensor:
    b, one = node.b, 1 << _FRACTION_BITS
    x = b.cast(node[0], np.int32 if node[0].dtype == np.int8 else np.int64)
    for axis, old, new in _extents(node):
        source, target = _spans(node, old, new, np.int64)
        step = b.div(b.add(b.mul(source, one), b.div(target, 2)), target)
        places = b.mul(b.cast(b.arange(new), np.int64), step)
        if node.option("HalfPixelCenters"):
            places = b.add(places, b.sub(b.div(step, 2), one // 2))
        below = b.apply("shift_right", places, _FRACTION_BITS)
        share = b.along(b.cast(b.apply("and", places, one - 1), x.dtype), axis, 4)
        first, second = (b.gather(x, _inside(b, b.add(below, side), old), axis) for side in (0, 1))
        x = b.add(b.mul(first, b.sub(one, share)), b.mul(second, share))
    return b.cast(divide_rounded(b, x, one * one), node[0].dtype)


def _resampler(node: OperatorView) -> Tensor:
    """Bilinear samples at (x, y) points, in pixels. All around the picture is zero."""
    b, points = node.b, node[1]
    batch, height, width, _ = node[0].shape
    require(points.rank > 1 and (points.shape[0], points.shape[-1]) == (batch, 2), "{} are no points", points.shape)
    points = b.where(b.apply("isnan", points), -1, points)
    taps = [
        taps_around(b, b.clip(b.gather(points, b.constant(component), -1), -1, extent), extent)
        for component, extent in ((1, height), (0, width))
    ]
    return functools.reduce(b.add, weighted_corners(b, node[0], b.arange(batch, 0, points.rank - 1), taps))


CONVERTERS: dict[str, Converter] = {
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "Resampler": _resampler,
}
