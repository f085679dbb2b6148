"""Shortens squeeze-and-excite on a GPU: a global pool and two small products.

The pool first sums each line, which many work-groups can share and a depthwise convolution does as it stores. The
products become weighted sums, so that one kernel can make the rest of the pool and both of them (`repeated_work.py`).
"""

import math
from collections.abc import Mapping

from clinfer.compiler.passes.long_reductions import by_lines
from clinfer.compiler.passes.rewrite import rewrite
from clinfer.compiler.tails import is_pointwise, tail_of
from clinfer.compiler.window_fusion import sums_lines_of_window
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import typical

MOST_SUMMED_WEIGHTS = 1 << 18
"""Of a product that becomes a sum. Each item of the batch reads them all. 0 leaves the products as they are."""
LARGEST_BATCH = 64
MANY_PIXELS = 512
"""From here on, summing the lines first is worth a kernel of its own."""


def shorten_excitations(graph: Graph) -> Graph:
    consumers, outputs = graph.consumers(), set(graph.outputs.values())
    pools: set[Tensor] = set()
    products: set[Tensor] = set()

    def product_after(node: Tensor, batch: int) -> Tensor | None:
        tail = tail_of(node, consumers, outputs)
        return tail.reader if tail and is_pointwise(tail.reader) and math.prod(tail.last.shape[:-1]) == batch else None

    for node in graph.nodes:
        if node.op != "reduce" or node.dtype != "float32" or node.attrs["axes"] != tuple(range(1, node.rank - 1)):
            continue
        x, batch = node.inputs[0], node.shape[0]
        if (first := product_after(node, batch)) is None:
            continue
        if node.rank > 3 and (sums_lines_of_window(x) or typical(math.prod(x.shape[1:-1])) >= MANY_PIXELS):
            pools.add(node)
        if (second := product_after(first, batch)) and typical(batch) <= LARGEST_BATCH and _is_small(first):
            products.update(filter(_is_small, (first, second)))

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node in pools:
            return by_lines(b, new[node.inputs[0]], node)
        if node not in products:
            return None
        x, weights = new[node.inputs[0]], new[node.inputs[1]]
        rows, (terms, columns) = math.prod(x.shape[:-1]), weights.shape[-2:]
        weighted = b.mul(b.reshape(x, (rows, terms, 1)), b.reshape(weights, (1, terms, columns)))
        return b.reshape(b.reduce(weighted, "sum", [1]), node.shape)

    return rewrite(graph, replace) if pools or products else graph


def _is_small(product: Tensor) -> bool:
    weights = product.inputs[1]
    return product.dtype == "float32" and weights.size <= MOST_SUMMED_WEIGHTS and min(weights.shape[-2:]) > 1
