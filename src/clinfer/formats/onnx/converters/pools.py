"""Pools. Like convolutions, they go to channels-last and back."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.converters.windows import WindowAttributes, window_of
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.dims import is_symbolic
from clinfer.graph.windows import average_pool, seen_by


def _with_overhang(node: Node, window: WindowAttributes, extents: Sequence[int]) -> WindowAttributes:
    """Pads for a last, partial window, unless that would start beyond the input.

    ceil_mode adds one. So does a window a little larger than its input, since ONNX's division rounds towards zero.
    """
    if node.get("auto_pad", "").startswith("SAME"):
        return window
    pads = []
    for extent, (before, after), span, stride in zip(extents, window.pads, window.spans, window.strides, strict=True):
        room = extent + before + after - span
        # This much gives every extent its count of positions. A fixed one takes only what the last window covers.
        extra = max(min(stride, span - after) - 1, 0) if node.get("ceil_mode") or room < 0 else 0
        if not is_symbolic(room):
            extra = max(extra - (room + extra) % stride, 0) if room > -stride else 0
        elif room <= -stride:
            extra = 0
        pads.append((before, after + extra))
    return window._replace(pads=pads)


def _max_pool(b: StageBuilder, node: Node, x: Tensor) -> tuple[Tensor, Tensor | None]:
    window = _with_overhang(node, window_of(node, x.shape[2:], node["kernel_shape"]), x.shape[2:])
    y = b.move_axis(b.pool(b.move_axis(x, 1, -1), "max", *window), -1, 1)
    return y, _max_places(b, node, x, y, window) if node.wants(1) else None


def _max_places(b: StageBuilder, node: Node, x: Tensor, maxima: Tensor, window: WindowAttributes) -> Tensor:
    """Where in the flattened input each maximum first occurs."""
    order = range(2, x.rank) if node.get("storage_order") else range(x.rank - 1, 1, -1)
    places, stride = b.constant(0, np.int32), 1
    for axis in (*order, 1, 0):
        places, stride = (
            b.add(places, b.mul(b.arange(x.shape[axis], axis, x.rank), b.scalar(stride, np.int32))),
            stride * x.shape[axis],
        )
    pads = [(0, 0), (0, 0), *window.pads]
    padded, places = b.pad(x, pads), b.pad(places, pads, -1)
    found = b.full(maxima.shape, -1, np.int32)
    for tap in itertools.product(*map(range, window.size)):
        cuts = [slice(None)] * 2 + seen_by(tap, maxima.shape[2:], window.strides, window.dilations)
        is_first = b.apply("and", b.apply("less", found, 0), b.apply("equal", b.slice(padded, cuts), maxima))
        found = b.where(is_first, b.slice(places, cuts), found)
    return b.cast(found, np.int64)


def average(b: StageBuilder, node: Node, x: Tensor, count_overhang: bool = False) -> Tensor:
    window = window_of(node, x.shape[2:], node["kernel_shape"])
    whole = _with_overhang(node, window, x.shape[2:])
    counted = (whole if count_overhang else window).pads if node.get("count_include_pad") else None
    y = average_pool(b, b.move_axis(x, 1, -1), *whole, counted)
    return b.move_axis(y, -1, 1)


def _raised(b: StageBuilder, x: Tensor, power: float) -> Tensor:
    if power in (1, 2, 0.5):
        return b.mul(x, x) if power == 2 else b.apply("abs" if power == 1 else "sqrt", x)
    return b.apply("pow", b.apply("abs", x), power)


def _lp_pool(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    window = _with_overhang(node, window_of(node, x.shape[2:], node["kernel_shape"]), x.shape[2:])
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


CONVERTERS: dict[str, Converter] = {
    "MaxPool": _max_pool,
    "AveragePool": average,
    "LpPool": _lp_pool,
    "GlobalAveragePool": lambda b, node, x: compose.mean(b, x, range(2, x.rank)),
    "GlobalMaxPool": lambda b, node, x: b.reduce(x, "max", range(2, x.rank)),
    "GlobalLpPool": _global_lp_pool,
    "MaxUnpool": _max_unpool,
}
