"""Operators that pick or place elements by indices that may come from data."""

from collections.abc import Callable

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.builder import normal_axis

_COMBINERS = {"none": "last", "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


def _scattered(
    b: StageBuilder, node: Node, x: Tensor, updates: Tensor, place: Callable[[Tensor, Tensor, str], Tensor]
) -> Tensor:
    combiner = node.choice("reduction", "none", _COMBINERS)
    if combiner != "mean":
        return place(x, updates, combiner)
    counts = place(b.full(x.shape, 1, np.int32), b.full(updates.shape, 1, np.int32), "sum")
    wide = b.wide(x).dtype if x.dtype.kind == "f" else np.promote_types(x.dtype, f"{x.dtype.kind}4")
    total = place(b.cast(x, wide), b.cast(updates, wide), "sum")
    return b.cast(b.apply("div" if wide.kind == "f" else "floor_div", total, b.cast(counts, wide)), x.dtype)


def _scatter_elements(b: StageBuilder, node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = node.get("axis", 0)
    return _scattered(b, node, x, updates, lambda old, new, how: b.scatter(old, indices, new, axis, how))


def _scatter_nd(b: StageBuilder, node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _scattered(b, node, x, updates, lambda old, new, how: compose.scatter_nd(b, old, indices, new, how))


def _tensor_scatter(b: StageBuilder, node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = normal_axis(node.get("axis", -2), cache.rank)
    places = b.arange(update.shape[axis], axis, cache.rank)
    circular = node.choice("mode", "linear", ("linear", "circular")) == "circular"
    if starts is not None:
        starts = b.apply("mod", starts, cache.shape[axis]) if circular else starts
        places = b.add(places, b.along(compose.checked_below(b, starts, cache.shape[axis] + 1), 0, cache.rank))
    if circular:
        places = b.apply("mod", places, cache.shape[axis])
    return b.scatter(cache, b.broadcast(places, update.shape), update, axis)


def _one_hot(b: StageBuilder, node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (count,), axis = b.ints(depth), normal_axis(node.get("axis", -1), indices.rank + 1)
    places = compose.insert_axis(b, b.cast(indices, np.int64), axis)
    places = b.where(b.apply("less", places, 0), b.add(places, count), places)
    hot = b.apply("equal", places, b.cast(b.arange(count, axis, places.rank), np.int64))
    return b.where(hot, b.slice_axis(values, 0, 1, 2), b.slice_axis(values, 0, 0, 1))


def _top_k(b: StageBuilder, node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis = node.get("axis", -1)
    order = b.argsort(x, axis, node["k"] if k is None else b.number(k), node.get("largest", 1))
    return b.gather_elements(x, order, axis), order


def _reverse_sequence(b: StageBuilder, node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    return compose.reverse_sequences(b, x, lengths, node.get("time_axis", 0), node.get("batch_axis", 1))


CONVERTERS: dict[str, Converter] = {
    "Gather": lambda b, node, x, indices: b.gather(x, indices, node.get("axis", 0)),
    "GatherElements": lambda b, node, x, indices: b.gather_elements(x, indices, node.get("axis", 0)),
    "GatherND": lambda b, node, x, indices: compose.gather_nd(b, x, indices, node.get("batch_dims", 0)),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "OneHot": _one_hot,
    "TopK": _top_k,
    "ReverseSequence": _reverse_sequence,
}
