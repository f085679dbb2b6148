"""Convolutions and pools. Each goes to channels-last and back; a pass cancels the transposes between layers."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.operators.base import require
from clinfer.graph.windows import Pads, average_pool, conv_transpose, same_pads

_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True)]

    def positions(self, extents: Sequence[int]) -> list[int]:
        axes = zip(extents, self.pads, self.spans, self.strides, strict=True)
        return [(extent + sum(pair) - span) // stride + 1 for extent, pair, span, stride in axes]


def window_of(node: Node, extents: Sequence[int], size: Sequence[int]) -> Window:
    rank = len(extents)
    strides, dilations = node.get("strides") or [1] * rank, node.get("dilations") or [1] * rank
    flat = node.get("pads") or [0] * 2 * rank
    fits = rank > 0 and len(size) == len(strides) == len(dilations) == rank and len(flat) == 2 * rank
    require(fits, "its window {}, strides, dilations or pads do not fit an image of {}", size, extents)
    require(min(*size, *strides, *dilations) > 0, "its window, strides and dilations must be positive")
    auto = node.choice("auto_pad", "NOTSET", _AUTO_PADS)
    pads: Pads = [(0, 0)] * rank if auto == "VALID" else list(zip(flat[:rank], flat[rank:], strict=True))
    if auto.startswith("SAME"):
        pads = [(a, z) if auto == "SAME_UPPER" else (z, a) for a, z in same_pads(extents, size, strides, dilations)]
    return Window(size, strides, dilations, pads)


def _with_ceiling(node: Node, window: Window, extents: Sequence[int]) -> Window:
    """ceil_mode adds a last, partial window, unless that would start beyond the input."""
    if not node.get("ceil_mode"):
        return window
    pads = []
    for extent, (before, after), span, stride in zip(extents, window.pads, window.spans, window.strides, strict=True):
        last = -((span - extent - before - after) // stride) * stride
        pads.append((before, max(after, last + span - extent - before) if last < extent + before else after))
    return window._replace(pads=pads)


def convolve(b: StageBuilder, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    window = window_of(node, x.shape[2:], weights.shape[2:])
    kernel = b.transpose(weights, (*range(2, weights.rank), 1, 0))
    y = b.conv(b.move_axis(x, 1, -1), kernel, window.strides, window.dilations, window.pads, node.get("group", 1))
    return b.move_axis(y if bias is None else b.add(y, bias), -1, 1)


def _causal_conv(
    b: StageBuilder, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, past: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    dilation = node.get("dilation", 1)
    history = (weights.shape[2] - 1) * dilation
    whole = b.pad(x, [(0, 0), (0, 0), (history, 0)]) if past is None else b.concat([past, x], 2)
    kernel = b.transpose(b.wide(weights), (2, 1, 0))
    y = b.conv(b.move_axis(b.wide(whole), 1, -1), kernel, [1], [dilation], [(0, 0)], x.shape[1])
    y = y if bias is None else b.add(y, b.wide(bias))
    if node.choice("activation", "none", ("none", "silu", "swish")) != "none":
        y = b.mul(y, b.apply("sigmoid", y))
    return b.move_axis(b.cast(y, x.dtype), -1, 1), b.slice_axis(whole, 2, x.shape[2], None)


def _conv_transpose(b: StageBuilder, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    extents, groups, auto = x.shape[2:], node.get("group", 1), node.get("auto_pad", "NOTSET")
    window = window_of(node, extents, weights.shape[2:])
    axes = zip(extents, window.strides, window.spans, node.get("output_padding") or [0] * len(extents), strict=True)
    full = [(extent - 1) * stride + span + extra for extent, stride, span, extra in axes]
    wanted = node.get("output_shape", ())[-len(extents) :]
    if not wanted and auto.startswith("SAME"):
        wanted = [extent * stride for extent, stride in zip(extents, window.strides, strict=True)]
    if wanted:
        excess = [max(whole - extent, 0) for whole, extent in zip(full, wanted, strict=True)]
        crops = [total // 2 if auto == "SAME_UPPER" else total - total // 2 for total in excess]
    else:
        crops = [before for before, _ in window.pads]
        wanted = [whole - sum(pair) for whole, pair in zip(full, window.pads, strict=True)]
    channels, filters, *size = weights.shape
    grouped = b.reshape(weights, (groups, channels // groups, filters, *size))
    kernel = b.transpose(grouped, (*range(3, grouped.rank), 1, 0, 2))
    kernel = b.reshape(kernel, (*size, channels // groups, groups * filters))
    y = conv_transpose(b, b.move_axis(x, 1, -1), kernel, window.strides, window.dilations, crops, wanted, groups)
    return b.move_axis(y if bias is None else b.add(y, bias), -1, 1)


def _max_pool(b: StageBuilder, node: Node, x: Tensor) -> tuple[Tensor, Tensor | None]:
    window = _with_ceiling(node, window_of(node, x.shape[2:], node["kernel_shape"]), x.shape[2:])
    y = b.move_axis(b.pool(b.move_axis(x, 1, -1), "max", *window), -1, 1)
    return y, _max_places(b, node, x, y, window) if node.wants(1) else None


def _tap(window: Window, tap: Sequence[int], counts: Sequence[int]) -> list[slice]:
    """What one place in the window sees of the padded [batch, channels, *spatial], at all the window's positions."""
    axes = zip(tap, window.dilations, window.strides, counts, strict=True)
    return [slice(None)] * 2 + [slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes]


def _max_places(b: StageBuilder, node: Node, x: Tensor, maxima: Tensor, window: Window) -> Tensor:
    """Where in the flattened input each maximum first occurs."""
    order = range(2, x.rank) if node.get("storage_order") else range(x.rank - 1, 1, -1)
    places, stride = b.constant(0, np.int32), 1
    for axis in (*order, 1, 0):
        places, stride = b.add(places, b.mul(b.arange(x.shape[axis], axis, x.rank), stride)), stride * x.shape[axis]
    pads = [(0, 0), (0, 0), *window.pads]
    padded, places = b.pad(x, pads), b.pad(places, pads, -1)
    found = b.full(maxima.shape, -1, np.int32)
    for tap in itertools.product(*map(range, window.size)):
        cuts = _tap(window, tap, maxima.shape[2:])
        is_first = b.apply("and", b.apply("less", found, 0), b.apply("equal", b.slice(padded, cuts), maxima))
        found = b.where(is_first, b.slice(places, cuts), found)
    return b.cast(found, np.int64)


def average(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    window = window_of(node, x.shape[2:], node["kernel_shape"])
    counted = window.pads if node.get("count_include_pad") else None
    y = average_pool(b, b.move_axis(x, 1, -1), *_with_ceiling(node, window, x.shape[2:]), counted)
    return b.move_axis(y, -1, 1)


def _raised(b: StageBuilder, x: Tensor, power: float) -> Tensor:
    if power in (1, 2, 0.5):
        return b.mul(x, x) if power == 2 else b.apply("abs" if power == 1 else "sqrt", x)
    return b.apply("pow", b.apply("abs", x), power)


def _lp_pool(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    window = _with_ceiling(node, window_of(node, x.shape[2:], node["kernel_shape"]), x.shape[2:])
    total = b.pool(b.move_axis(_raised(b, b.wide(x), node.get("p", 2)), 1, -1), "sum", *window)
    return b.cast(_raised(b, b.move_axis(total, -1, 1), 1 / node.get("p", 2)), x.dtype)


def _global_lp_pool(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    total = b.reduce(_raised(b, b.wide(x), node.get("p", 2)), "sum", range(2, x.rank))
    return b.cast(_raised(b, total, 1 / node.get("p", 2)), x.dtype)


def _max_unpool(b: StageBuilder, node: Node, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    window = window_of(node, x.shape[2:], node["kernel_shape"])
    axes = zip(x.shape[2:], window.strides, window.size, window.pads, strict=True)
    natural = [*x.shape[:2], *((extent - 1) * stride + size - sum(pair) for extent, stride, size, pair in axes)]
    wanted = natural if shape is None else b.ints(shape)
    indices = b.where(b.apply("less", indices, 0), math.prod(wanted), indices)  # none counts from the end
    flat = b.scatter(b.full([math.prod(wanted)], 0, x.dtype), b.reshape(indices, [-1]), b.reshape(x, [-1]), 0)
    return b.reshape(flat, wanted)


def _columns_to_image(b: StageBuilder, node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    """A transposed convolution whose every filter copies one row of the columns to its place in the block."""
    extents = b.ints(image)
    window = window_of(node, extents, b.ints(block))
    taps, counts = math.prod(window.size), window.positions(extents)
    rows = b.move_axis(b.reshape(x, (x.shape[0] * x.shape[1] // taps, taps, *counts)), 1, -1)
    picks = b.cast(b.apply("equal", b.arange(taps, 0, 2), b.arange(taps, 1, 2)), x.dtype)
    kernel, crops = b.reshape(picks, (*window.size, taps, 1)), [before for before, _ in window.pads]
    y = conv_transpose(b, rows, kernel, window.strides, window.dilations, crops, extents)
    return b.reshape(y, (x.shape[0], x.shape[1] // taps, *extents))


def _local_response_norm(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    size, wide = node["size"], b.wide(x)
    require(0 < size <= 1024, "its size {} is not from 1 to 1024", size)
    squares = b.pad(
        b.mul(wide, wide), [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    )
    total = functools.reduce(b.add, (b.slice_axis(squares, 1, at, at + x.shape[1]) for at in range(size)))
    base = b.add(b.mul(total, node.get("alpha", 1e-4) / size), node.get("bias", 1.0))
    return b.cast(b.mul(wide, b.apply("pow", base, -node.get("beta", 0.75))), x.dtype)


CONVERTERS: dict[str, Converter] = {
    "Conv": convolve,
    "ConvTranspose": _conv_transpose,
    "CausalConvWithState": _causal_conv,
    "MaxPool": _max_pool,
    "AveragePool": average,
    "LpPool": _lp_pool,
    "GlobalAveragePool": lambda b, node, x: compose.mean(b, x, range(2, x.rank)),
    "GlobalMaxPool": lambda b, node, x: b.reduce(x, "max", range(2, x.rank)),
    "GlobalLpPool": _global_lp_pool,
    "MaxUnpool": _max_unpool,
    "Col2Im": _columns_to_image,
    "LRN": _local_response_norm,
}
