"""Moves a layer norm or an RMS norm into the products that read it, where waiting for its kernel costs the most.

norm(x) · W is (x · W′) × r + β · W. W′ takes in the gain and the centring, and r is one number for each row. It follows
from the sums of the row and of its squares, which Hopper's products make as they go (`kernels/row_sums.py`).
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from clinfer.compiler.fusion import stored
from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of, sole_consumers, split_constant, sums_rows
from clinfer.graph import Array, Builder, Constant, Graph, Tensor
from clinfer.graph.dims import is_symbolic, typical
from clinfer.graph.flops import flops
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.packed import packed

MOST_FLOPS = 4_000_000_000
"""An estimate. In a longer product, many work-groups would repeat the sums that one kernel makes once."""
NOISE = 2.0**-20
"""A variance under this share of the mean square is that of a constant row, as far as halves can tell."""


class _Norm(NamedTuple):
    """`scaled` is x, less its mean if `is_centred`, times or over what `steps` make of its sum of squares."""

    x: Tensor
    is_centred: bool
    steps: list[Tensor]
    scaled: Tensor
    gain: Tensor | None
    shift: Tensor | None


def fold_norms(graph: Graph, halved: Container[Tensor]) -> tuple[Graph, set[Tensor]]:
    """The new graph, and those of its nodes that the products are to work out."""
    consumers, sole, outputs = graph.consumers(), sole_consumers(graph), set(graph.outputs.values())

    def suits(node: Tensor) -> bool:
        if node.op != "matmul" or (weights := node.inputs[1]).constant is None or packed(weights):
            return False
        is_matrix = weights.size == weights.shape[-2] * weights.shape[-1] and weights.shape[-2] % 8 == 0
        return is_matrix and weights in halved and typical(flops(node)) <= MOST_FLOPS

    def leads_only_to_products(x: Tensor) -> bool:
        """A norm that a residual reads too needs its kernel anyway, and nothing is gained."""
        readers = (leads_only_to_products(each) if each.op == "reshape" else suits(each) for each in consumers[x])
        return x not in outputs and all(readers)

    norms: dict[Tensor, _Norm] = {}
    for node in filter(suits, graph.nodes):
        result = stored(node.inputs[0])
        norm = _norm_behind(result) if result.shape[-1:] == node.inputs[0].shape[-1:] else None
        if norm and result in halved and stored(norm.x) in halved and leads_only_to_products(result):
            norms[node] = norm
    inlined: set[Tensor] = set()
    shifted: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def fold(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op == "add" and (parts := split_constant(node)) and parts[0] in shifted and parts[0] in sole:
            product, shift = shifted[parts[0]]
            return b.add(product, b.add(shift, parts[1])) if parts[1].size == parts[1].shape[-1] else None
        if node not in norms:
            return None
        norm, (left, weights) = norms[node], node.inputs
        b.layers = layers_of(norm.scaled, left)
        x = b.reshape(new[norm.x], left.shape)
        factor = _factor(b, x, norm)
        inlined.update(_between(x, factor))
        b.layers = node.layers
        product = b.mul(b.matmul(x, _folded(b, weights, norm)), factor)
        if norm.shift is None:
            return product
        shifted[node] = product, b.matmul(b.reshape(norm.shift, (1, -1)), weights)
        return b.add(*shifted[node])

    return (rewrite(graph, fold), inlined) if norms else (graph, inlined)


def _norm_behind(node: Tensor) -> _Norm | None:
    node, shift = _by_columns(node, "add")
    node, gain = _by_columns(node, "mul")
    if node.op not in ("mul", "div") or node.dtype != np.float32 or node.rank < 2 or is_symbolic(node.shape[-1]):
        return None
    centred, squares = node.inputs[:: -1 if node.op == "mul" and node.inputs[0].shape[-1] == 1 else 1]
    steps: list[Tensor] = []
    while squares.inputs and OPERATORS[squares.op].kind is Kind.ELEMENTWISE and squares.dtype == np.float32:
        computed = [each for each in squares.inputs if scalar_of(each) is None]
        if len(computed) != 1:
            return None
        steps, squares = [squares, *steps], computed[0]
    if not sums_rows(squares) or (squares.inputs[0].op, *squares.inputs[0].inputs) != ("mul", centred, centred):
        return None
    is_centred = centred.op == "sub" and _is_mean(centred.inputs[1], centred.inputs[0])
    return _Norm(centred.inputs[0] if is_centred else centred, is_centred, steps, node, gain, shift)


def _by_columns(node: Tensor, op: str) -> tuple[Tensor, Tensor | None]:
    """The node as x `op` a number for each column, or else itself."""
    parts = split_constant(node) if node.op == op and node.rank else None
    return parts if parts and parts[1].size == parts[1].shape[-1] == node.shape[-1] else (node, None)


def _is_mean(node: Tensor, x: Tensor) -> bool:
    count = x.shape[-1]
    if node.op not in ("div", "mul") or scalar_of(node.inputs[1]) != (count if node.op == "div" else 1 / count):
        return False
    return sums_rows(node.inputs[0]) and node.inputs[0].inputs[0] is x


def _factor(b: Builder, x: Tensor, norm: _Norm) -> Tensor:
    """For each row."""
    squares = b.reduce(b.mul(x, x), "sum", [-1])
    if norm.is_centred:
        total = b.reduce(x, "sum", [-1])
        squares = b.apply("max", b.sub(b.mul(squares, 1 - NOISE), b.mul(b.mul(total, total), 1 / x.shape[-1])), 0)
    value = squares
    for step in norm.steps:
        operands = (value if (number := scalar_of(each)) is None else number for each in step.inputs)
        value = b.apply(step.op, *operands)
    # The rounded weights of a constant row do not quite cancel, and its factor would be huge.
    gate = b.apply("min", b.mul(squares, 2.0**100), 1) if norm.is_centred else 1
    return b.apply(norm.scaled.op, gate, value)


def _between(x: Tensor, node: Tensor) -> set[Tensor]:
    return {node}.union(*(_between(x, each) for each in node.inputs)) if node.inputs and node is not x else set()


def _folded(b: Builder, weights: Tensor, norm: _Norm) -> Tensor:
    def fold(matrix: Array, gain: Array | float = 1) -> Array:
        scaled: Array = matrix * np.reshape(gain, (-1, 1)).astype(matrix.dtype)
        if norm.is_centred:
            scaled -= scaled.mean(-2, np.float64, keepdims=True).astype(matrix.dtype)
        return scaled

    sources = tuple(each.constant for each in (weights, norm.gain) if each and each.constant)
    return b.constant(Constant(weights.shape, weights.dtype, fold, sources, ("folded norm", norm.is_centred)))
