"""The StableHLO operators that converters leave in a file when no builtin matches."""

import math
from collections.abc import Sequence

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.formats.tflite.converters.movement import spread
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.graph import Builder, Shape, Tensor
from clinfer.graph.operators.base import replaced, require

_COMBINERS = {
    "STABLEHLO_ADD": "sum",
    "STABLEHLO_MULTIPLY": "prod",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
}


def _listed(node: OperatorView, name: str) -> Shape:
    return node.option(name) or ()


def _combiner(node: OperatorView) -> str:
    """What the operator's subgraph does with an old value and a new one."""
    (body,) = node.operator.subgraphs
    if not body.operators and body.outputs == body.inputs[1:]:
        return "last"
    if len(body.operators) != 1 or body.operators[0].layer.operator not in _COMBINERS:
        raise UnsupportedError("it may only add, multiply, replace, or take a maximum or minimum")
    return _COMBINERS[body.operators[0].layer.operator]


def _pad(node: OperatorView) -> Tensor:
    apart = spread(node.b, node[0], [gap + 1 for gap in _listed(node, "InteriorPadding")], node[1])
    pads = zip(_listed(node, "EdgePaddingLow"), _listed(node, "EdgePaddingHigh"), strict=True)
    return node.b.pad(apart, pads, node[1])


def _window_places(
    node: OperatorView, window_axes: Shape, dropped: Shape, indexed: Shape, sizes: Sequence[int], clamp: bool
) -> list[Tensor]:
    """For each axis of input 0, the coordinates of all elements of the windows that start at the indices in input 1.

    A window has the `sizes`. It lies along `window_axes` of the result, apart from its `dropped` axes.
    """
    b, x, indices, vector_axis = node.b, node[0], node[1], node.option("IndexVectorDim")
    indices = b.reshape(indices, (*indices.shape, 1)) if vector_axis == indices.rank else indices
    shape = list(replaced(indices.shape, vector_axis))
    for axis in window_axes:
        shape.insert(axis, 1)
    along = dict(zip((axis for axis in range(x.rank) if axis not in dropped), window_axes, strict=True))
    places = []
    for axis, (extent, size) in enumerate(zip(x.shape, sizes, strict=True)):
        require(0 <= size <= extent, "a window of {} does not fit shape {}", sizes, x.shape)
        place = b.reshape(b.arange(size), [size if each == along.get(axis) else 1 for each in range(len(shape))])
        if axis in indexed:
            start = b.reshape(b.gather(indices, b.constant(indexed.index(axis)), vector_axis), shape)
            start = b.clip(start, 0, extent - size) if clamp else b.clip(start, -size, extent)
            place = b.add(b.cast(start, np.int32), place)
        places.append(place)
    return places


def _flat(b: Builder, places: Sequence[Tensor], shape: Shape) -> Tensor:
    flat = places[0]
    for place, extent in zip(places[1:], shape[1:], strict=True):
        flat = b.add(b.mul(flat, extent), place)
    return flat


def _gather(node: OperatorView) -> Tensor:
    names = ("OffsetDims", "CollapsedSliceDims", "StartIndexMap", "SliceSizes")
    window_axes, dropped, indexed, sizes = (_listed(node, name) for name in names)
    places = _window_places(node, window_axes, dropped, indexed, sizes, clamp=True)
    return node.b.gather(node.b.reshape(node[0], [node[0].size]), _flat(node.b, places, node[0].shape), 0)


def _scatter(node: OperatorView) -> Tensor:
    """What falls outside goes to a spare last element."""
    b, x, updates = node.b, node[0], node[2]
    names = ("UpdateWindowDims", "InsertedWindowDims", "ScatterDimsToOperandDims")
    window_axes, dropped, indexed = (_listed(node, name) for name in names)
    sizes = [updates.shape[axis] for axis in window_axes]
    for axis in dropped:
        sizes.insert(axis, 1)
    places = _window_places(node, window_axes, dropped, indexed, sizes, clamp=False)
    flat = _flat(b, places, x.shape)
    for place, extent in zip(places, x.shape, strict=True):
        flat = b.where(b.apply("equal", place, b.clip(place, 0, extent - 1)), flat, x.size)
    targets, spare = (
        b.reshape(b.broadcast(flat, updates.shape), [updates.size]),
        b.pad(b.reshape(x, [x.size]), [(0, 1)]),
    )
    result = b.scatter(spare, targets, b.reshape(updates, targets.shape), 0, _combiner(node))
    return b.reshape(b.slice_axis(result, 0, 0, x.size), x.shape)


def _reduce_window(node: OperatorView) -> Tensor:
    """One axis at a time. Input 1 is both the padding and where each window starts from."""
    b, x, start, combiner = node.b, node[0], node.b.reshape(node[1], ()), _combiner(node)
    if combiner not in ("sum", "max"):
        raise UnsupportedError("only sums and maxima over windows are supported")
    ones, amounts = (1,) * x.rank, _listed(node, "Padding") or (0, 0) * x.rank
    x = spread(b, x, _listed(node, "BaseDilations") or ones, start)
    x = b.pad(x, zip(amounts[::2], amounts[1::2], strict=True), start)
    steps = _listed(node, "WindowStrides") or ones, _listed(node, "WindowDilations") or ones
    for axis, (size, stride, dilation) in enumerate(zip(_listed(node, "WindowDimensions"), *steps, strict=True)):
        if (size, stride) != (1, 1):
            lines = b.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))
            pooled = b.pool(lines, combiner, [size], [stride], [dilation], [(0, 0)])
            x = b.reshape(pooled, replaced(x.shape, axis, pooled.shape[1]))
    return b.apply("add" if combiner == "sum" else "max", x, start)


CONVERTERS: dict[str, Converter] = {
    "STABLEHLO_PAD": _pad,
    "STABLEHLO_GATHER": _gather,
    "STABLEHLO_SCATTER": _scatter,
    "STABLEHLO_REDUCE_WINDOW": _reduce_window,
    # The reader has put the decomposition before it, and made the results its inputs.
    "STABLEHLO_COMPOSITE": lambda node: [node[index] for index in range(node.count)],
}
