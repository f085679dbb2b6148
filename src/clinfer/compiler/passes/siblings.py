"""Merges products of one tensor with several weights, such as attention's Q, K and V, into one wider product."""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import layers_of, rewrite, sole_consumers, split_constant
from clinfer.graph import Builder, Graph, Tensor


def merge_siblings(graph: Graph) -> Graph:
    sole = sole_consumers(graph)
    families: dict[Tensor, list[tuple[Tensor, Tensor, Tensor | None]]] = {}
    for node in graph.nodes:
        if node.op == "matmul" and node.inputs[1].constant is not None and set(node.inputs[1].shape[:-2]) <= {1}:
            end, bias = node, None
            parts = split_constant(sole[node]) if node in sole and sole[node].op == "add" else None
            if parts and parts[1].size == parts[1].shape[-1] == node.shape[-1]:
                end, bias = sole[node], parts[1]
            # Arithmetic after the bias would lose its place in the product's kernel.
            if end in sole and sole[end].op in ("reshape", "transpose"):
                families.setdefault(node.inputs[0], []).append((node, end, bias))
    source_of = {end: source for source, family in families.items() if len(family) > 1 for _, end, _ in family}
    merged: dict[Tensor, Tensor] = {}

    def merge(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node not in source_of:
            return None
        source = source_of[node]
        products, ends, biases = zip(*families[source], strict=True)
        if source not in merged:
            b.layers = layers_of(*products, *ends)
            merged[source] = b.matmul(new[source], b.concat([each.inputs[1] for each in products], -1))
            if any(biases):
                zeros = [b.full((1,) * (node.rank - 1) + end.shape[-1:], 0, node.dtype) for end in ends]
                filled = [bias or zero for bias, zero in zip(biases, zeros, strict=True)]
                merged[source] = b.add(merged[source], b.concat(filled, -1))
        start = sum(end.shape[-1] for end in ends[: ends.index(node)])
        b.layers = ()
        return b.slice_axis(merged[source], -1, start, start + node.shape[-1])

    return rewrite(graph, merge) if source_of else graph
