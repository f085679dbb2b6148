"""Computes 3×3 convolutions by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

The middle is a batch of 36 matrix products. Around it, a CPU transforms whole tiles, and a GPU one axis at a time.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from clinfer.compiler.passes.narrow_operands import extremes, widened_bounds
from clinfer.compiler.passes.rewrite import Verdict, rewrite
from clinfer.graph import Array, Builder, Constant, Graph, Shape, Tensor
from clinfer.graph.dims import typical

TILE, SPAN = 4, 6
FEWEST_CHANNELS, FEWEST_INTEGER_CHANNELS = 32, 64
"""With fewer, the transforms cost more than they save. For a CPU's floats it is the harmonic mean with the filters."""
GPU_CHANNELS, GPU_RESULTS = 128, 500_000
"""The least for a GPU, where each transform is a kernel of its own and a trip through memory."""
SMALLEST_SIDE = 12
"""On smaller pictures, reading four times the weights costs more than the multiplications saved."""
LARGEST_OPERAND = 2**15 // 100
"""The input's transform makes a number up to 100 times as large, and that must fit in 16 bits."""
DENOMINATOR, _TWOS = 24, 6
"""Of the transforms' fractions along one axis, and the factors of two in its square."""

# Interpolation at 0, ±1, ±2 and infinity.
_POINTS = np.array([0, 1, -1, 2, -2.0])


def _transforms() -> tuple[Array, Array, Array, Array]:
    """The matrices for the input, the filter and the output, and a factor for each point that is left out of them."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(SPAN)).T.round(12)
    scales = np.array([np.abs(row[row != 0]).min() for row in interpolation])[:, None]
    return (interpolation / scales).round(), evaluation(3), evaluation(TILE).T, scales


def use_winograd(graph: Graph, on_gpu: bool = False) -> Graph:
    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.dtype != np.float32 or not _suits(node, GPU_CHANNELS if on_gpu else 1):
            return None
        channels, filters = node.inputs[1].shape[2:]
        is_narrow = 2 * channels * filters < FEWEST_CHANNELS * (channels + filters)
        if is_narrow or (on_gpu and typical(node.size) < GPU_RESULTS):
            return None
        for_input, for_filter, for_output, scales = _transforms()
        x, weights = (new[each] for each in node.inputs)
        return _convolved(b, node, x, weights, (for_input, for_filter * scales, for_output, for_output), on_gpu)

    return rewrite(graph, replace)


def use_integer_winograd(graph: Graph, verdict: Verdict) -> Graph:
    """For bytes, exactly. The transforms' fractions are multiplied away, and sums wrap until that is undone."""
    bounds = widened_bounds(graph, partial(verdict, extremes))

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.inputs[0] not in bounds or not _suits(node, FEWEST_INTEGER_CHANNELS):
            return None
        (x, weights), reach = (new[each] for each in node.inputs), max(map(abs, bounds[node.inputs[0]]))
        assert weights.constant
        if reach > LARGEST_OPERAND or reach * verdict(_heaviest_filter, weights.constant) >= 2 ** (31 - _TWOS):
            return None
        for_input, for_filter, for_output, scales = _transforms()
        whole = (for_output * scales.T * DENOMINATOR).round().astype(np.int64)
        # An odd factor has an inverse in 32 bits. The twos are shifted out, which is what limits the sums.
        last = whole * pow(DENOMINATOR**2 >> _TWOS, -1, 2**32)
        matrices = for_input, for_filter, whole.astype(np.uint32), last.astype(np.uint32)
        total = _convolved(b, node, b.cast(x, np.int16), weights, matrices)
        return b.apply("shift_right", b.cast(total, np.int32), _TWOS)

    return rewrite(graph, replace) if bounds else graph


def _heaviest_filter(weights: Constant) -> int:
    return int(np.abs(weights.array(), dtype=np.int64).sum(axis=(0, 1, 2)).max())


def _suits(node: Tensor, fewest_channels: int) -> bool:
    if node.op != "conv" or (weights := node.inputs[1]).constant is None:
        return False
    plain = node.attrs["strides"] == node.attrs["dilations"] == (1, 1) and node.attrs["groups"] == 1
    if not plain or weights.shape[:2] != (3, 3) or min(weights.shape[2:]) < fewest_channels:
        return False
    return min(map(typical, node.shape[1:3])) >= SMALLEST_SIDE


def _convolved(
    b: Builder, node: Tensor, x: Tensor, weights: Tensor, matrices: Sequence[Array], by_axes: bool = False
) -> Tensor:
    """The matrices are for the input, the filter, and the output down and across."""
    (batch, height, width, filters), (for_input, for_filter, *for_outputs) = node.shape, matrices
    down, across = (height + TILE - 1) // TILE, (width + TILE - 1) // TILE
    before = tuple(each for each, _ in node.attrs["pads"])

    if by_axes:
        for axis, tiles, padding in zip((1, 2), (down, across), before, strict=True):
            x = _spread_along(b, x, axis, tiles, padding, for_input)
        x = b.transpose(b.reshape(x, (batch, SPAN, down, SPAN, across, -1)), (1, 3, 0, 2, 4, 5))
    else:
        x = _by_tiles(b, x, (for_input, for_input), TILE, before, (down * SPAN, across * SPAN))
        x = b.transpose(b.reshape(x, (batch, down, SPAN, across, SPAN, -1)), (2, 4, 0, 1, 3, 5))
    # A product for each channel: one large one would wake BLAS's threads, which then spin while kernels compile.
    by_channel = b.transpose(b.reshape(weights, (9, -1, filters)), (1, 0, 2))
    spread = b.transpose(b.matmul(b.constant(np.kron(for_filter, for_filter), node.dtype), by_channel), (1, 0, 2))
    products = b.matmul(b.reshape(b.cast(x, node.dtype), (SPAN**2, batch * down * across, -1)), spread)
    y = b.transpose(b.reshape(products, (SPAN, SPAN, batch, down, across, filters)), (2, 3, 0, 4, 1, 5))
    y = b.reshape(y, (batch, down * SPAN, across * SPAN, filters))
    y = b.cast(y, np.uint32) if node.dtype == np.int32 else y

    if not by_axes:
        return _by_tiles(b, y, for_outputs, SPAN, (0, 0), (height, width))
    for axis, extent, tiles, for_output in zip((1, 2), (height, width), (down, across), for_outputs, strict=True):
        y = _gathered_along(b, y, axis, tiles, extent, for_output)
    return y


def _by_tiles(b: Builder, x: Tensor, matrices: Sequence[Array], stride: int, before: Shape, size: Shape) -> Tensor:
    whole = tuple(tuple(map(tuple, each.astype(np.int64).tolist())) for each in matrices)
    return b.node("transform_tiles", [x], matrices=whole, stride=stride, before=before, size=size)


def _spread_along(b: Builder, x: Tensor, axis: int, tiles: int, before: int, matrix: Array) -> Tensor:
    taps, factors = _sparse(matrix)
    places = b.add(b.constant(taps[:, None], np.int32), b.sub(b.mul(b.arange(tiles, 1, 3), TILE), before))
    held = b.apply("min", b.apply("max", places, 0), x.shape[axis] - 1)
    shares = b.where(b.apply("equal", held, places), b.constant(factors[:, None], x.dtype), 0)
    return b.resample(x, b.reshape(held, (SPAN * tiles, -1)), b.reshape(shares, (SPAN * tiles, -1)), axis)


def _gathered_along(b: Builder, y: Tensor, axis: int, tiles: int, extent: int, matrix: Array) -> Tensor:
    taps, factors = _sparse(matrix)
    places = b.add(b.constant(taps, np.int32), b.mul(b.arange(tiles, 0, 3), SPAN))
    shares = b.broadcast(b.constant(factors[None], y.dtype), places.shape)
    tables = (b.slice(b.reshape(each, (TILE * tiles, -1)), [slice(extent)]) for each in (places, shares))
    return b.resample(y, next(tables), next(tables), axis)


def _sparse(matrix: Array) -> tuple[Array, Array]:
    """The places and values of each row's factors that are not zero, padded with zeros to one length."""
    taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, : (matrix != 0).sum(axis=1).max()]
    return taps, np.take_along_axis(matrix, taps, axis=1)
