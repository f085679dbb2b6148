"""Matrix products and Einsum."""

import math
from collections import Counter
from collections.abc import Sequence

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor
from clinfer.graph.limits import MAX_RANK, within
from clinfer.graph.operators.base import require
from clinfer.graph.operators.elementwise import broadcast_shape

Labels = list[str]


def scaled(b: StageBuilder, x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return b.mul(x, factor) if x.dtype.kind == "f" else b.cast(b.mul(b.wide(x), factor), x.dtype)


def matrix_product(b: StageBuilder, node: Node, left: Tensor, right: Tensor) -> Tensor:
    """With the node's transA and transB."""
    left = b.move_axis(left, -1, -2) if node.get("transA") and left.rank > 1 else left
    right = b.move_axis(right, -1, -2) if node.get("transB") and right.rank > 1 else right
    return b.matmul(left, right)


def gemm(b: StageBuilder, node: Node, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product = scaled(b, matrix_product(b, node, left, right), node.get("alpha", 1))
    beta = node.get("beta", 1)
    return product if bias is None or not beta else b.add(product, scaled(b, bias, beta))


def _labels(term: str, spare: int) -> Labels:
    """An ellipsis stands for `spare` axes, labelled by their distance from its end so that they broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(f".{distance}" for distance in range(spare if ellipsis else 0, 0, -1)), *after]


def _arranged(b: StageBuilder, x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
    """One axis for each group of labels."""
    ordered = b.transpose(x, [labels.index(label) for group in groups for label in group])
    return b.reshape(ordered, [math.prod(x.shape[labels.index(label)] for label in group) for group in groups])


def _diagonal(b: StageBuilder, x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """Leaves each label once."""
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        extent, others = x.shape[first], [axis for axis in range(x.rank) if axis not in (first, second)]
        flat = b.reshape(b.transpose(x, [*others, first, second]), [*(x.shape[axis] for axis in others), extent**2])
        x, labels = b.slice_axis(flat, -1, 0, None, extent + 1), [*(labels[axis] for axis in others), repeated[0]]
    return x, labels


def _summed(b: StageBuilder, x: Tensor, labels: Labels, kept: Sequence[str]) -> tuple[Tensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return b.reduce(x, "sum", axes, keep=False), [label for label in labels if label in kept]


def _contract(
    b: StageBuilder, x: Tensor, left: Labels, y: Tensor, right: Labels, needed: Labels
) -> tuple[Tensor, Labels]:
    (x, left), (y, right) = _summed(b, x, left, needed + right), _summed(b, y, right, needed + left)
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    extents = dict(zip(left, x.shape, strict=True))
    for label, extent in zip(right, y.shape, strict=True):
        extents[label] = broadcast_shape((extents.get(label, 1),), (extent,))[0]
    x = b.broadcast(x, [extents[label] if label in inner else n for label, n in zip(left, x.shape, strict=True)])
    y = b.broadcast(y, [extents[label] if label in inner else n for label, n in zip(right, y.shape, strict=True)])
    leading = [[label] for label in batch]
    x, y = _arranged(b, x, left, *leading, rows, inner), _arranged(b, y, right, *leading, inner, columns)
    labels = batch + rows + columns
    return b.reshape(b.matmul(x, y) if inner else b.mul(x, y), [extents[label] for label in labels]), labels


def _einsum(b: StageBuilder, node: Node, *operands: Tensor) -> Tensor:
    """Operands are contracted from left to right, each pair by one matrix product."""
    equation = node["equation"].replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    within(len(terms), 2 * MAX_RANK, "its operands")
    within(len(wanted.replace("...", "")), MAX_RANK, "rank")
    require(len(terms) == len(operands), "{!r} does not fit {} inputs", equation, len(operands))
    spares = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    labelled = [_labels(term, spare) for term, spare in zip(terms, spares, strict=True)]
    ranks = [x.rank for x in operands]
    require(list(map(len, labelled)) == ranks, "{!r} does not fit inputs of ranks {}", equation, ranks)
    if not arrow:
        wanted = "..." + "".join(
            sorted(label for label, count in Counter(given).items() if count == 1 and label != ",")
        )
    result = _labels(wanted, max(spares))
    x, labels = _diagonal(b, operands[0], labelled[0])
    for position in range(1, len(operands)):
        needed = result + [label for later in labelled[position + 1 :] for label in later]
        x, labels = _contract(b, x, labels, *_diagonal(b, operands[position], labelled[position]), needed)
    x, labels = _summed(b, x, labels, result)
    return b.transpose(x, [labels.index(label) for label in result])


CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda b, node, left, right: b.matmul(left, right),
    "Gemm": gemm,
    "Einsum": _einsum,
}
