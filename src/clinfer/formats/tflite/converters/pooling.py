"""Pools, and MediaPipe's pair that remembers and restores where each maximum was."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tflite import Padding

from clinfer.errors import UnsupportedError
from clinfer.formats.tflite.activation import finish, finish_steps
from clinfer.formats.tflite.converters.linear import window_pads
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import divide_rounded, offset
from clinfer.graph import Tensor, windows
from clinfer.graph.limits import MAX_WINDOW, within
from clinfer.graph.operators.base import require


class _Window(NamedTuple):
    """A pool's window. Its fields are in the order in which the builder takes them."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: windows.Pads


def _window(node: OperatorView) -> _Window:
    if "ksize" in node.operator.options:  # The 3D pools keep TensorFlow's attributes.
        require(node.option("data_format") in (0, "NDHWC"), "its channels must come last")
        sizes, strides = node.option("ksize")[1:-1], node.option("strides")[1:-1]
        padding = {"SAME": Padding.SAME, "VALID": Padding.VALID}[node.option("padding")]
    else:
        sizes = node.option("FilterHeight"), node.option("FilterWidth")
        strides, padding = (node.option("StrideH"), node.option("StrideW")), node.option("Padding")
    dilations = [1] * len(sizes)
    pads = window_pads(padding, node[0].shape[1:-1], sizes, strides, dilations)
    return _Window(sizes, strides, dilations, pads)


def _finish_stored(node: OperatorView, x: Tensor) -> Tensor:
    """A pool's input and output share their quantization."""
    return finish_steps(node, offset(node.b, node.b.cast(x, np.int32), -node.affine(None)[1]))


def _max_pool(node: OperatorView) -> Tensor:
    largest = node.b.pool(node[0], "max", *_window(node))
    if not node.is_quantized():
        return finish(node, largest)
    return _finish_stored(node, largest) if node.option("FusedActivationFunction") else largest


def _average_pool(node: OperatorView) -> Tensor:
    b, x, window = node.b, node[0], _window(node)
    if not node.is_quantized():
        return finish(node, windows.average_pool(b, x, *window))
    total = b.pool(b.cast(x, np.int32), "sum", *window)
    return _finish_stored(node, divide_rounded(b, total, windows.window_counts(b, x.shape[1:-1], *window)))


def _l2_pool(node: OperatorView) -> Tensor:
    b, x = node.b, node.real(0)
    return finish(node, b.apply("sqrt", windows.average_pool(b, b.mul(x, x), *_window(node))))


def _taps(window: _Window) -> list[tuple[int, ...]]:
    within(math.prod(window.sizes), MAX_WINDOW, "the taps of its window")
    return list(itertools.product(*map(range, window.sizes)))


def _max_pool_with_argmax(node: OperatorView) -> list[Tensor]:
    """The second result is the first maximum's place in its window, plus 0.1 if it is a float."""
    b, window = node.b, _window(node)
    largest = b.pool(node[0], "max", *window)
    padded = b.pad(node[0], [(0, 0), *window.pads, (0, 0)], -np.inf)
    places = b.full(largest.shape, 0, np.int32)
    for place, tap in reversed(list(enumerate(_taps(window)))):
        seen = b.slice(padded, [slice(None), *windows.seen_by(tap, largest.shape[1:3], window.strides, (1, 1))])
        places = b.where(b.apply("equal", seen, largest), place, places)
    places = b.cast(places, node.operator.outputs[1].dtype)
    return [finish(node, largest), b.add(places, 0.1) if places.dtype.kind == "f" else places]


def _max_unpool(node: OperatorView) -> Tensor:
    """Each element becomes a window of zeros, with itself at its place."""
    b, x, window = node.b, node[0], _window(node)
    if window.sizes != window.strides:
        raise UnsupportedError("only windows as large as their strides are supported")
    (batch, height, width, depth), (rows, columns) = x.shape, window.sizes
    apart = (batch, height, 1, width, 1, depth)
    places = b.constant(np.arange(len(_taps(window))).reshape(rows, 1, columns, 1), np.int32)
    hit = b.apply("equal", b.reshape(b.cast(node[1], np.int32), apart), places)
    return b.reshape(b.where(hit, b.reshape(x, apart), 0), (batch, height * rows, width * columns, depth))


CONVERTERS: dict[str, Converter] = {
    "MAX_POOL_2D": _max_pool,
    "AVERAGE_POOL_2D": _average_pool,
    "L2_POOL_2D": _l2_pool,
    "MaxPool3D": _max_pool,
    "AveragePool3D": _average_pool,
    "MaxPoolingWithArgmax2D": _max_pool_with_argmax,
    "MaxUnpooling2D": _max_unpool,
}
