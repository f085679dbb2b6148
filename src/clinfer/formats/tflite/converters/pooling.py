"""Pools, and MediaPipe's pair that remembers and restores where each maximum was."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tflite import Padding

from clinfer.formats.tflite.activation import finish, finish_steps
from clinfer.formats.tflite.converters.linear import window_pads
from clinfer.formats.tflite.node import Converter, Node
from clinfer.formats.tflite.quantization import divide_rounded, offset
from clinfer.graph import Tensor, windows
from clinfer.graph.operators.base import require


class _Window(NamedTuple):
    """In the order in which the builder takes them."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: windows.Pads


def _window(node: Node, extents: Sequence[int] | None = None) -> _Window:
    if "ksize" in node.operator.options:  # The 3D pools keep TensorFlow's attributes.
        require(node.option("data_format") in (0, "NDHWC"), "its channels must come last")
        sizes, strides = node.option("ksize")[1:-1], node.option("strides")[1:-1]
        padding = {"SAME": Padding.SAME, "VALID": Padding.VALID}[node.option("padding")]
    else:
        sizes = node.option("FilterHeight"), node.option("FilterWidth")
        strides, padding = (node.option("StrideH"), node.option("StrideW")), node.option("Padding")
    dilations = [1] * len(sizes)
    pads = window_pads(padding, extents or node[0].shape[1:-1], sizes, strides, dilations)
    return _Window(sizes, strides, dilations, pads)


def _finish_stored(node: Node, x: Tensor) -> Tensor:
    """A pool's input and output share their quantization."""
    return finish_steps(node, offset(node.b, node.b.cast(x, np.int32), -node.affine(None)[1]))


def _max_pool(node: Node) -> Tensor:
    largest = node.b.pool(node[0], "max", *_window(node))
    if not node.is_quantized():
        return finish(node, largest)
    return _finish_stored(node, largest) if node.option("FusedActivationFunction") else largest


def _average_pool(node: Node) -> Tensor:
    b, x, window = node.b, node[0], _window(node)
    if not node.is_quantized():
        return finish(node, windows.average_pool(b, x, *window))
    total = b.pool(b.cast(x, np.int32), "sum", *window)
    return _finish_stored(node, divide_rounded(b, total, windows.window_counts(x.shape[1:-1], *window)))


def _l2_pool(node: Node) -> Tensor:
    b, x = node.b, node.real(0)
    return finish(node, b.apply("sqrt", windows.average_pool(b, b.mul(x, x), *_window(node))))


def _taps(window: _Window) -> list[tuple[int, ...]]:
    require(np.prod(window.sizes) <= 1024, "its window {} is too large", window.sizes)
    return list(itertools.product(*map(range, window.sizes)))


def _max_pool_with_argmax(node: Node) -> list[Tensor]:
    """The second result is the first maximum's place in its window, plus 0.1 if it is a float."""
    b, window = node.b, _window(node)
    largest = b.pool(node[0], "max", *window)
    padded = b.pad(node[0], [(0, 0), *window.pads, (0, 0)], -np.inf)
    places = b.full(largest.shape, 0, np.int32)
    for place, tap in reversed(list(enumerate(_taps(window)))):
        axes = zip(tap, largest.shape[1:3], window.strides, strict=True)
        seen = b.slice(padded, [slice(None), *(slice(at, at + count * step, step) for at, count, step in axes)])
        places = b.where(b.apply("equal", seen, largest), place, places)
    places = b.cast(places, node.operator.outputs[1].dtype)
    return [finish(node, largest), b.add(places, 0.1) if places.dtype.kind == "f" else places]


def _max_unpool(node: Node) -> Tensor:
    """Where windows overlap, the later one's value stays."""
    b, x, places = node.b, node[0], node.b.cast(node[1], np.int32)
    require(x.rank == 4 and places.shape == x.shape, "places {} do not fit shape {}", places.shape, x.shape)
    batch, height, width, depth = x.shape
    (rows, columns), (down, across), _, _ = _window(node, (2**12, 2**12))
    full = (height - 1) * down + rows, (width - 1) * across + columns
    extents = (height * down, width * across) if node.option("Padding") == Padding.SAME else full
    window = _window(node, extents)
    corners = np.add.outer(np.arange(height) * down * full[1], np.arange(width) * across)[..., None]
    within = b.constant([row * full[1] + column for row, column in _taps(window)], np.int32)
    targets = b.reshape(b.add(b.gather(within, places, 0), b.constant(corners, np.int32)), (batch, -1, depth))
    zeros = b.full((batch, full[0] * full[1], depth), 0, x.dtype)
    spread = b.reshape(b.scatter(zeros, targets, b.reshape(x, targets.shape), 1), (batch, *full, depth))
    crops = [(-pad[0], pad[0] + extent - size) for pad, extent, size in zip(window.pads, extents, full, strict=True)]
    return b.pad(spread, [(0, 0), *crops, (0, 0)])


CONVERTERS: dict[str, Converter] = {
    "MAX_POOL_2D": _max_pool,
    "AVERAGE_POOL_2D": _average_pool,
    "L2_POOL_2D": _l2_pool,
    "MaxPool3D": _max_pool,
    "AveragePool3D": _average_pool,
    "MaxPoolingWithArgmax2D": _max_pool_with_argmax,
    "MaxUnpooling2D": _max_unpool,
}
