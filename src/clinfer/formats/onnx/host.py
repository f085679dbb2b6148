"""Operators whose place is the host: the shape of their result depends on data, or they only pass values on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clinfer.formats.boxes import best_apart
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Array, Tensor
from clinfer.graph.operators.base import require


def _non_zero(node: Node, x: Array, *earlier: Array) -> list[Array]:
    return [np.array(np.nonzero(np.atleast_1d(x)), np.int64)]


def _compress(node: Node, x: Array, condition: Array) -> list[Array]:
    return [np.compress(condition, x, node.get("axis"))]


def _unique(node: Node, x: Array) -> list[Array]:
    axis = node.get("axis")
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if node.get("sorted", 1) else np.argsort(first)
    indices = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [np.take(values, order, axis or 0), *(each.astype(np.int64) for each in indices)]


def _non_max_suppression(
    node: Node,
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    max_overlap: Array | None = None,
    min_score: Array | None = None,
) -> list[Array]:
    fits = boxes.ndim == scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, "boxes {} and scores {} do not fit each other", boxes.shape, scores.shape)
    first, second = boxes[..., :2], boxes[..., 2:]
    if node.get("center_point_box"):
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
    count = 0 if most is None else most.item()
    overlap = 0 if max_overlap is None else max_overlap.item()
    eligible = np.ones(scores.shape, bool) if min_score is None else scores > min_score.item()
    selected: list[tuple[int, int, int]] = []
    for image, label in np.argwhere(eligible.any(-1)):
        kept = best_apart(corners[image], scores[image, label], eligible[image, label], count, overlap)
        selected += [(image, label, box) for box in kept]
    return [np.array(selected, np.int64).reshape(-1, 3)]


def _element(node: Node, optional: Any) -> list[Any]:
    require(optional is not None, "its optional input is empty")
    return [optional]


def _insert(node: Node, sequence: list[Array], x: Array, position: Array | None = None) -> list[Any]:
    at = len(sequence) if position is None else position.item()
    require(abs(at) <= len(sequence), "position {} is outside a sequence of {}", at, len(sequence))
    return [[*sequence[:at], x, *sequence[at:]]]


def _join(node: Node, sequence: list[Array]) -> list[Array]:
    return [np.stack(sequence, node["axis"]) if node.get("new_axis") else np.concatenate(sequence, node["axis"])]


def _zip_map(node: Node, x: Array) -> list[Any]:
    labels = node.get("classlabels_strings") or node["classlabels_int64s"]
    return [[dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]]


def expected_shapes(node: Node, operands: Sequence[Any]) -> dict[str, tuple[int | None, ...]]:
    """What the result of a node on the host most likely looks like. A wrong guess costs only speed."""
    first = next((each.shape for each in operands if isinstance(each, Tensor)), ())
    shapes: list[tuple[int | None, ...]]
    if node.operator == "NonZero":
        shapes = [(max(len(first), 1), None)]
    elif node.operator == "NonMaxSuppression":
        shapes = [(None, 3)]
    elif node.operator == "Compress" and "axis" in node.attrs and -len(first) <= node["axis"] < len(first):
        shapes = [tuple(None if axis == node["axis"] % len(first) else n for axis, n in enumerate(first))]
    elif node.operator == "Loop":
        shapes = [getattr(each, "shape", ()) for each in operands[2:]]
    else:
        shapes = [first] if node.op_type.endswith("Like") or node.op_type in ("Bernoulli", "Dropout") else []
    return dict(zip(node.outputs, shapes, strict=False))


HOST_OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "NonZero": _non_zero,
    "Compress": _compress,
    "Unique": _unique,
    "NonMaxSuppression": _non_max_suppression,
    "Identity": lambda node, value: [value],
    "Optional": lambda node, value=None: [value],
    "OptionalHasElement": lambda node, optional=None: [np.array(optional is not None)],
    "OptionalGetElement": _element,
    "SequenceAt": lambda node, sequence, position: [sequence[position.item()]],
    "SequenceLength": lambda node, sequence: [np.array(len(sequence), np.int64)],
    "SequenceInsert": _insert,
    "ConcatFromSequence": _join,
    "ai.onnx.ml.ZipMap": _zip_map,
}
SEQUENCE_OPERATORS = frozenset(["SequenceConstruct", "SequenceErase", "SplitToSequence"])
"""Left to onnx.reference when the sequence was made by a loop or given by the caller."""
