"""Sequences whose length is known while tracing are lists of tensors, and cost nothing on the device."""

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.builder import normal_axis
from clinfer.graph.limits import MAX_NODES, within
from clinfer.graph.operators.base import replaced, require


def _split(b: StageBuilder, node: Node, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis = normal_axis(node.get("axis", 0), x.rank)
    if split is not None and split.rank:
        return compose.pieces(b, x, axis, b.ints(split))
    size = 1 if split is None else b.value(split).item()
    require(size > 0, "it cannot cut {} into pieces of {}", x.shape, size)
    within(x.shape[axis] // size, MAX_NODES, "its pieces")
    parts = [b.slice_axis(x, axis, start, start + size) for start in range(0, x.shape[axis], size)]
    if size == 1 and not node.get("keepdims", 1):  # PyTorch's unbind states the 1, and ONNX Runtime allows it.
        return [b.reshape(part, replaced(x.shape, axis)) for part in parts]
    return parts


def _join(b: StageBuilder, node: Node, parts: list[Tensor] | Tensor) -> Tensor:
    if isinstance(parts, Tensor) and node.get("new_axis"):  # A loop has stacked them already.
        return b.move_axis(parts, 0, node["axis"])
    assert isinstance(parts, list), "its input is no sequence"
    return compose.stack(b, parts, node["axis"]) if node.get("new_axis") else b.concat(parts, node["axis"])


def _insert(
    b: StageBuilder, node: Node, parts: list[Tensor], x: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    at = len(parts) if position is None else b.value(position).item()
    require(abs(at) <= len(parts), "position {} is outside a sequence of {}", at, len(parts))
    return [*parts[:at], x, *parts[at:]]


def _place(b: StageBuilder, parts: list[Tensor], position: Tensor | None) -> int:
    at: int = -1 if position is None else b.value(position).item()
    require(-len(parts) <= at < len(parts), "position {} is outside a sequence of {}", at, len(parts))
    return at


def _erase(b: StageBuilder, node: Node, parts: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    kept = list(parts)
    del kept[_place(b, parts, position)]
    return kept


CONVERTERS: dict[str, Converter] = {
    "SequenceEmpty": lambda b, node: [],
    "SequenceConstruct": lambda b, node, *parts: list(parts),
    "SequenceAt": lambda b, node, parts, position: parts[_place(b, parts, position)],
    "SequenceLength": lambda b, node, parts: b.constant(len(parts), "int64"),
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split,
    "ConcatFromSequence": _join,
}
