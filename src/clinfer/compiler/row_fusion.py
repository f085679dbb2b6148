"""What a product of a few rows by packed weights takes into its kernel: the norm or the merging of attention
before it, and a gate's other half.

Such a product is bound by memory, so work that each work-group repeats is cheaper than another kernel.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from clinfer.compiler.passes.rewrite import sums_rows
from clinfer.compiler.passes.siblings import gates
from clinfer.graph import Graph, Tensor
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.packed import packed
from clinfer.kernels.row_product import is_row_product

MOST_NORM_NODES = 24


class RowFusion(NamedTuple):
    """The nodes to inline whatever they cost, and for the second product of each gate, the first."""

    norms: frozenset[Tensor] = frozenset()
    partners: Mapping[Tensor, Tensor] = {}


def plan_rows(graph: Graph, refusal: Callable[[Tensor], str | None]) -> RowFusion:
    products = {node for node in graph.nodes if _is_row_product(node) and not refusal(node)}
    if not products:
        return RowFusion()
    consumers, outputs = graph.consumers(), set(graph.outputs.values())
    norms: set[Tensor] = set()
    for node in graph.nodes:
        if node.op == "reduce" and node not in norms:
            nodes = _norm_from(node, consumers, products)
            norms.update(nodes if outputs.isdisjoint(nodes) and not any(map(refusal, nodes)) else ())
        elif node.op == "merge_attention" and node.attrs["inlined"] and not refusal(node):
            norms.update([node] * _leads_only_to(products, node, consumers, outputs))
    return RowFusion(frozenset(norms), {up: gate for gate, up in gates(graph) if gate in products})


def _is_row_product(node: Tensor) -> bool:
    weights = packed(node.inputs[1]) if node.op == "matmul" else None
    return bool(
        weights
        and is_row_product(node.shape, node.dtype.name, weights.shape, weights.matrix.format, weights.transposed)
    )


def _leads_only_to(
    products: set[Tensor], node: Tensor, consumers: Mapping[Tensor, list[Tensor]], outputs: set[Tensor]
) -> bool:
    while node not in outputs and len(consumers[node]) == 1:
        (node,) = consumers[node]
        if node.op not in ("reshape", "transpose", "cast", "where"):
            return node in products
    return False


def _norm_from(first: Tensor, consumers: Mapping[Tensor, list[Tensor]], products: set[Tensor]) -> list[Tensor]:
    """All that follows from a sum over each row, if that is nothing but the left operands of such products."""
    (summed,) = first.inputs
    rows, depth = math.prod(summed.shape[:-1]), summed.shape[-1]

    def keeps_rows(node: Tensor) -> bool:
        if not node.rank or math.prod(node.shape[:-1]) != rows or node.shape[-1] not in (1, depth):
            return False
        if node.op == "reduce":
            return sums_rows(node) and node.dtype == "float32" and node.inputs[0].shape[-1] == depth
        return node.op == "reshape" or OPERATORS[node.op].kind is Kind.ELEMENTWISE

    nodes = [first]
    for node in nodes:
        if len(nodes) > MOST_NORM_NODES or not keeps_rows(node):
            return []
        for reader in consumers[node]:
            if reader in products and node.shape[-1] != depth:
                return []
            nodes += [reader] * (reader not in products and reader not in nodes)
    is_square = bool(summed.inputs) and consumers[summed] == [first] and OPERATORS[summed.op].kind is Kind.ELEMENTWISE
    return nodes + [summed] * is_square
