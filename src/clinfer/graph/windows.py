"""Sliding-window layers composed of convolution and pooling. Tensors are [batch, *spatial, channels]."""

import math
from collections.abc import Sequence

import numpy as np

from clinfer.graph.builder import Builder
from clinfer.graph.dims import same
from clinfer.graph.limits import MAX_TABLE, within
from clinfer.graph.operators.base import replaced, require
from clinfer.graph.tensor import Tensor

Pads = Sequence[tuple[int, int]]


def same_pads(extents: Sequence[int], window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Pads:
    """Padding that gives ⌈extent / stride⌉ positions, an odd element going after."""
    totals = map(_same_total, extents, window, strides, dilations)
    return [(total // 2, total - total // 2) for total in totals]


def _same_total(extent: int, size: int, stride: int, dilation: int) -> int:
    reach = (size - 1) * dilation
    missing = reach - (extent - 1) % stride
    if reach >= stride - 1:
        return missing
    return missing * (missing // stride + 1) if reach else 0  # max(missing, 0), with no comparison to guard


def seen_by(tap: Sequence[int], counts: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> list[slice]:
    """What one place in a window sees along each padded axis, at all the window's positions."""
    axes = zip(tap, counts, strides, dilations, strict=True)
    return [slice(at * gap, at * gap + max((count - 1) * step + 1, 0), step) for at, count, step, gap in axes]


def window_counts(
    b: Builder,
    extents: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
    counted_pads: Pads | None = None,
) -> Tensor:
    """How many elements each window position covers, as [1, *positions, 1]. `counted_pads` count as elements."""
    table = b.constant(1, np.int32)
    for axis, extent in enumerate(extents):
        (before, after), (low, high) = pads[axis], counted_pads[axis] if counted_pads else (0, 0)
        size, gap, stride = window[axis], dilations[axis], strides[axis]
        if same((before, after), (low, high)):
            table = b.mul(table, size)
            continue
        positions = (extent + before + after - (size - 1) * gap - 1) // stride + 1
        within(positions * table.size, MAX_TABLE, "the positions of its window")
        starts = b.mul(b.arange(positions), stride)
        edges = (b.scalar(before + edge + gap - 1, np.int32) for edge in (-low, extent + high))
        first, end = (b.clip(b.div(b.sub(edge, starts), gap), 0, size) for edge in edges)
        counts = b.apply("max", b.sub(end, first), 0)
        if counts.constant is not None and counts.size and not np.ptp(counts.constant.array()):
            counts = b.slice_axis(counts, 0, 0, 1)
        table = b.mul(table, b.along(counts, axis + 1, len(extents) + 2))
    return table


def average_pool(
    b: Builder,
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
    counted_pads: Pads | None = None,
) -> Tensor:
    total = b.pool(b.cast(x, np.promote_types(x.dtype, np.float32)), "sum", window, strides, dilations, pads)
    counts = window_counts(b, x.shape[1:-1], window, strides, dilations, pads, counted_pads)
    return b.cast(b.div(total, b.cast(b.apply("max", counts, 1), total.dtype)), x.dtype)


def conv_transpose(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    crops: Sequence[int],
    extents: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """Weights are [*window, channels / groups, filters]. The result starts `crops` in and has the spatial `extents`.

    Each phase of the stride is an ordinary convolution with its own share of the taps. All phases run as one
    convolution with more filters, which are then interleaved, so no multiplication is spent on inserted zeros.
    """
    rank = x.rank - 2
    fits = weights.rank == x.rank and len(strides) == len(dilations) == len(crops) == len(extents) == rank
    require(fits and min(*strides, *dilations) > 0, "weights {} do not fit an input of {}", weights.shape, x.shape)
    *_, depth, filters = weights.shape
    require(groups > 0 and filters % groups == 0, "{} filters cannot form {} groups", filters, groups)
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        weights = _spread(b, weights, axis, dilation, stride)
    taps = [size // stride for size, stride in zip(weights.shape, strides, strict=False)]
    phased = b.reshape(weights, (*(n for pair in zip(taps, strides, strict=True) for n in pair), depth, groups, -1))
    phased = b.transpose(phased, (*range(0, 2 * rank, 2), -3, -2, *range(1, 2 * rank, 2), -1))
    flipped = b.slice(b.reshape(phased, (*taps, depth, -1)), [slice(None, None, -1)] * rank)
    phases = b.conv(x, flipped, [1] * rank, [1] * rank, [(size - 1, size - 1) for size in taps], groups)

    batch, *steps, _ = phases.shape
    split = b.reshape(phases, (batch, *steps, groups, *strides, filters // groups))
    order = (0, *(n for axis in range(1, rank + 1) for n in (axis, rank + 1 + axis)), rank + 1, -1)
    full = [math.prod(pair) for pair in zip(steps, strides, strict=True)]
    joined = b.reshape(b.transpose(split, order), (batch, *full, filters))
    pads = [(-crop, crop + extent - size) for crop, extent, size in zip(crops, extents, full, strict=True)]
    return b.pad(joined, [(0, 0), *pads, (0, 0)])


def _spread(b: Builder, weights: Tensor, axis: int, dilation: int, stride: int) -> Tensor:
    """Puts the dilation's zeros between the taps, and zeros after them up to a multiple of the stride."""

    def lengthened(tensor: Tensor, along: int, amount: int) -> Tensor:
        return b.pad(tensor, [(0, amount if each == along else 0) for each in range(tensor.rank)])

    size = weights.shape[axis]
    apart = lengthened(b.reshape(weights, replaced(weights.shape, axis, size, 1)), axis + 1, dilation - 1)
    span = (size - 1) * dilation + 1
    joined = b.reshape(apart, replaced(weights.shape, axis, size * dilation))
    return lengthened(joined, axis, span + -span % stride - size * dilation)
