"""Operators that interpolate an image at places computed from data."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.converters.windows import window_of
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose, limits
from clinfer.graph.operators.base import require
from clinfer.graph.sampling import taps_around, weighted_corners

_MODES = {"linear": "linear", "bilinear": "linear", "nearest": "nearest", "cubic": "cubic", "bicubic": "cubic"}
_COUNTS_ONLY = "counts only"


def _component(b: StageBuilder, x: Tensor, at: int, axis: int = -1) -> Tensor:
    return b.gather(x, b.constant(at, np.int32), axis)


def _grid_sample(b: StageBuilder, node: Node, x: Tensor, grid: Tensor) -> Tensor:
    extents, corners = x.shape[2:], bool(node.get("align_corners"))
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(extents))
    require(fits and len(extents) <= 4, "a grid of shape {} does not fit an input of {}", grid.shape, x.shape)
    mode = node.choice("mode", "linear", _MODES)
    padding = node.choice("padding_mode", "zeros", ("zeros", "border", "reflection"))
    taps = []
    for axis, extent in enumerate(extents):
        shifted = b.add(_component(b, b.wide(grid), len(extents) - 1 - axis), 1)
        places = b.mul(b.mul(shifted, extent - 1) if corners else b.sub(b.mul(shifted, extent), 1), 0.5)
        taps.append(taps_around(b, places, extent, mode, padding, corners))
    weighted = weighted_corners(b, b.move_axis(b.wide(x), 1, -1), b.arange(x.shape[0], 0, x.rank - 1), taps)
    return b.move_axis(b.cast(functools.reduce(b.add, weighted), x.dtype), -1, 1)


def with_sample_counts(nodes: Iterable[Node]) -> Iterator[Node]:
    """Without a ratio, RoiAlign's largest box sets a shape. A node of its own makes that a dimension."""
    for node in nodes:
        if node.operator == "RoiAlign" and len(node.inputs) == 3 and _is_adaptive(node):
            counts = f"{node.outputs} samples"
            yield replace(node, outputs=(counts,), attrs={**node.attrs, _COUNTS_ONLY: 1})
            node = replace(node, inputs=(*node.inputs, counts))
        yield node


def _is_adaptive(node: Node) -> bool:
    ratio = node.get("sampling_ratio", 0)
    return isinstance(ratio, int) and ratio <= 0


def _bins(node: Node) -> list[int]:
    bins = [node.get("output_height", 1), node.get("output_width", 1)]
    require(min(bins) > 0, "its output must have a positive size")
    return bins


def _most_samples(b: StageBuilder, node: Node, boxes: Tensor) -> Tensor:
    """Of any bin, down and across, with room for rounding."""
    starts, ends = (b.slice_axis(b.wide(boxes), 1, first, stop, -1) for first, stop in ((1, None), (3, 1)))
    largest = b.reduce(b.sub(ends, starts), "max", [0], keep=False)
    pixels = b.mul(
        largest, b.constant([1.001 * node.get("spatial_scale", 1.0) / n for n in _bins(node)], largest.dtype)
    )
    return b.add(b.cast(b.where(b.apply("less", 0, pixels), b.apply("min", pixels, 2**30), 0), np.int32), 1)


def _roi_align(
    b: StageBuilder, node: Node, x: Tensor, boxes: Tensor, image: Tensor, samples: Tensor | None = None
) -> Tensor:
    """Samples are laid out as [box, bin row, bin column, sample row, sample column]."""
    if _COUNTS_ONLY in node.attrs:
        return _most_samples(b, node, boxes)
    usual = "half_pixel" if node.version >= 16 else "output_half_pixel"
    shift = node.choice("coordinate_transformation_mode", usual, {"half_pixel": 0.5, "output_half_pixel": 0})
    scale, ratio = node.get("spatial_scale", 1.0), node.get("sampling_ratio", 0)
    edges = b.sub(b.mul(b.wide(boxes), scale), shift)
    taps, counts = [], []
    for axis, bins in enumerate(_bins(node)):
        start, end = (b.along(_component(b, edges, at - axis), 0, 5) for at in (1, 3))
        size = b.div(b.sub(end, start) if shift else b.apply("max", b.sub(end, start), 1), bins)
        count, most = b.constant(ratio, size.dtype), ratio
        if samples is not None:  # Each box has as many samples as its bins have pixels.
            count, most = b.apply("ceil", size), b.ints(samples)[axis]
        bin_, sample = (b.cast(b.arange(n, at + axis, 5), size.dtype) for n, at in ((bins, 1), (most, 3)))
        used, count = b.apply("less", sample, count), b.apply("max", count, 1)
        places = b.add(b.add(start, b.mul(bin_, size)), b.div(b.mul(b.add(sample, 0.5), size), count))
        extent = x.shape[2 + axis]
        used = b.apply("and", used, b.apply("equal", places, b.clip(places, -1, extent)))
        pair = taps_around(b, b.clip(places, 0, extent - 1), extent, padding="border")
        taps.append([(index, b.where(used, weight, 0)) for index, weight in pair])
        counts.append(count)
    image = b.along(compose.checked_below(b, image, x.shape[0]), 0, 5)
    weighted = weighted_corners(b, b.move_axis(b.wide(x), 1, -1), image, taps)
    if node.choice("mode", "avg", ("avg", "max")) == "max":
        y = b.reduce(functools.reduce(functools.partial(b.apply, "max"), weighted), "max", [3, 4], keep=False)
    else:
        total = b.reduce(functools.reduce(b.add, weighted), "sum", [3, 4], keep=False)
        y = b.div(total, b.along(b.mul(*counts), 0, 4))
    return b.move_axis(b.cast(y, x.dtype), -1, 1)


def _deform_conv(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Gathers what each window sees, laid out as [batch, offset group, tap, position], for a 1×1 convolution."""
    (batch, channels, *extents), groups = x.shape, node.get("offset_group", 1)
    window = window_of(node, extents, weights.shape[2:])
    counts = window.positions(extents)
    require(list(offsets.shape[2:]) == counts, "offsets {} do not fit {} positions", offsets.shape, counts)
    shape = (batch, groups, math.prod(window.size), math.prod(counts))
    moves = b.reshape(b.wide(offsets), (*shape[:3], len(extents), shape[3]))
    limits.within(len(extents) * shape[2] * shape[3], limits.MAX_TABLE, "the places that it samples")
    taps = []
    for axis, extent in enumerate(extents):
        inside = b.constant(np.indices(window.size)[axis].reshape(-1, 1) * window.dilations[axis], np.int32)
        starts = b.mul(b.arange(counts[axis], axis, len(counts)), window.strides[axis])
        starts = b.sub(b.reshape(b.broadcast(starts, counts), [shape[3]]), b.scalar(window.pads[axis][0], np.int32))
        regular = b.cast(b.add(inside, starts), moves.dtype)
        taps.append(taps_around(b, b.add(_component(b, moves, axis, 3), regular), extent))
    images = b.move_axis(b.reshape(x, (batch * groups, channels // groups, *extents)), 1, -1)
    seen = functools.reduce(
        b.add, weighted_corners(b, images, b.reshape(b.arange(batch * groups), (batch, groups, 1, 1)), taps)
    )
    if mask is not None:
        seen = b.mul(seen, b.reshape(mask, (*shape, 1)))
    columns = b.reshape(b.transpose(seen, (0, 3, 1, 4, 2)), (batch, shape[3], channels * shape[2]))
    kernel = b.move_axis(b.reshape(weights, (weights.shape[0], 1, -1)), 0, -1)
    y = b.conv(columns, kernel, [1], [1], [(0, 0)], node.get("group", 1))
    y = b.reshape(y if bias is None else b.add(y, bias), (batch, *counts, weights.shape[0]))
    return b.move_axis(y, -1, 1)


def _affine_grid(b: StageBuilder, node: Node, theta: Tensor, size: Tensor) -> Tensor:
    batch, _, *extents = b.ints(size)
    rank = len(extents)
    grid = b.reshape(_component(b, theta, rank), (batch, *[1] * rank, rank))
    for axis, extent in enumerate(extents):
        steps = b.cast(b.arange(extent, axis + 1, rank + 2), np.float32)
        if node.get("align_corners"):
            places = b.sub(b.mul(steps, b.div(2, b.apply("max", b.scalar(extent - 1, np.float32), 1))), 1)
        else:
            places = b.sub(b.mul(b.add(steps, 0.5), b.div(2, b.scalar(extent, np.float32))), 1)
        column = b.reshape(_component(b, theta, rank - 1 - axis), (batch, *[1] * rank, rank))
        grid = b.add(grid, b.mul(b.cast(places, theta.dtype), column))
    return grid


CONVERTERS: dict[str, Converter] = {
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
    "DeformConv": _deform_conv,
    "AffineGrid": _affine_grid,
}
