"""Merges products of one tensor with several weights, such as attention's Q, K and V, into one wider product."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.compiler.passes.rewrite import layers_of, rewrite, sole_consumers, split_constant
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.packed import packed

LONGEST_ACTIVATION = 24
"""In nodes."""


def merge_siblings(graph: Graph) -> Graph:
    return _merge_rescaled(_merge_biased(graph))


def _merge_biased(graph: Graph) -> Graph:
    sole = sole_consumers(graph)
    families: dict[object, list[tuple[Tensor, Tensor, Tensor | None]]] = {}
    gated = {each for pair in gates(graph) for each in pair}
    for node in graph.nodes:
        if node.op == "matmul" and node.inputs[1].constant is not None and set(node.inputs[1].shape[:-2]) <= {1}:
            end, bias = node, None
            parts = split_constant(sole[node]) if node in sole and sole[node].op == "add" else None
            if parts and parts[1].size == parts[1].shape[-1] == node.shape[-1]:
                end, bias = sole[node], parts[1]
            # Arithmetic after the bias would lose its place in the product's kernel. Packed weights must be merged
            # alike for every shape, so what follows them has no say.
            weights = packed(node.inputs[1])
            if node not in gated if weights else end in sole and sole[end].op in ("reshape", "transpose"):
                families.setdefault((node.inputs[0], weights and weights.kind), []).append((node, end, bias))
    for family in families.values():
        if packed(family[0][0].inputs[1]):  # The order of the nodes may change with the shape.
            family.sort(key=lambda member: _place(member[0]))
    source_of = {end: source for source, family in families.items() if len(family) > 1 for _, end, _ in family}
    merged: dict[object, Tensor] = {}

    def merge(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node not in source_of:
            return None
        source = source_of[node]
        products, ends, biases = zip(*families[source], strict=True)
        if source not in merged:
            b.layers = layers_of(*products, *ends)
            merged[source] = b.matmul(new[products[0].inputs[0]], b.concat([each.inputs[1] for each in products], -1))
            if any(biases):
                zeros = [b.full((1,) * (node.rank - 1) + end.shape[-1:], 0, node.dtype) for end in ends]
                filled = [bias or zero for bias, zero in zip(biases, zeros, strict=True)]
                merged[source] = b.add(merged[source], b.concat(filled, -1))
        start = sum(end.shape[-1] for end in ends[: ends.index(node)])
        b.layers = ()
        return b.slice_axis(merged[source], -1, start, start + node.shape[-1])

    return rewrite(graph, merge) if source_of else graph


def _merge_rescaled(graph: Graph) -> Graph:
    """Integer products, together with the like steps that rescale each. A step's constants are joined by columns."""
    products = [node for node in graph.nodes if node.op == "matmul" and node.dtype.kind == "i"]
    sole = sole_consumers(graph) if products else {}
    families: dict[object, list[list[Tensor]]] = {}
    for node in products:
        if node.inputs[1].constant is not None and set(node.inputs[1].shape[:-2]) <= {1}:
            path = [node]
            while path[-1] in sole and _is_by_columns(sole[path[-1]], path[-1]):
                path.append(sole[path[-1]])
            if path[-1] in sole and sole[path[-1]].op in ("reshape", "transpose"):
                steps = [(x.op, x.dtype, x.inputs.index(before)) for before, x in itertools.pairwise(path)]
                families.setdefault((node.inputs[0], *steps), []).append(path)
    family_of = {path[-1]: family for family in families.values() if len(family) > 1 for path in family}

    def merge(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node not in family_of:
            return None
        merged, widths = new[family_of[node][0][0].inputs[0]], [path[0].shape[-1] for path in family_of[node]]
        for same in zip(*family_of[node], strict=True):
            b.layers = layers_of(*same)
            if same[0].op == "quantize":
                merged = _quantized_by_columns(b, merged, same, widths)
                continue
            operands = zip(*(each.inputs for each in same), strict=True)
            joined = [_by_columns(b, each, widths, same[0].op) if each[0].constant else merged for each in operands]
            merged = b.node(same[0].op, joined, **same[0].attrs)
        start, b.layers = sum(widths[: same.index(node)]), ()
        return b.slice_axis(merged, -1, start, start + node.shape[-1])

    return rewrite(graph, merge) if family_of else graph


def _is_by_columns(node: Tensor, x: Tensor) -> bool:
    """Whether it takes each element of x with constants that depend on its column alone."""
    others = [each for each in node.inputs if each is not x]
    if len(others) != len(node.inputs) - 1:
        return False
    is_elementwise = OPERATORS[node.op].kind is Kind.ELEMENTWISE and node.shape == x.shape
    return is_elementwise and all(each.constant and each.size == each.shape[-1] for each in others)


def _by_columns(b: Builder, constants: Sequence[Tensor], widths: Sequence[int], op: str) -> Tensor:
    if op != "matmul" and len({each.constant.key for each in constants if each.constant}) == constants[0].size == 1:
        return constants[0]
    return b.concat([b.broadcast(x, (*x.shape[:-1], width)) for x, width in zip(constants, widths, strict=True)], -1)


def _quantized_by_columns(b: Builder, x: Tensor, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
    """What the parts do not share is applied before the rounding."""
    attrs = dict(parts[0].attrs)
    limits = np.iinfo(attrs["dtype"])
    for name, op, neutral in (("zero", "add", 0), ("low", "max", limits.min), ("high", "min", limits.max)):
        numbers = [each.attrs[name] - attrs["zero"] * (name != "zero") for each in parts]
        if len(set(numbers)) > 1:
            x, attrs[name] = b.apply(op, x, b.constant(np.repeat(numbers, widths), x.dtype)), int(neutral)
    return b.node("quantize", [x], **attrs)


def _place(product: Tensor) -> tuple[int, tuple[bytes, ...]]:
    weights = packed(product.inputs[1])
    assert weights
    return -product.shape[-1], weights.matrix.key


def gates(graph: Graph) -> list[tuple[Tensor, Tensor]]:
    """The pairs of products of one tensor by like packed weights that meet element by element, as in silu(a) × b."""
    families: dict[object, list[Tensor]] = {}
    for node in graph.nodes:
        if node.op == "matmul" and (weights := packed(node.inputs[1])):
            families.setdefault((node.inputs[0], weights.kind, weights.shape), []).append(node)
    pairs = [(family[0], family[1]) for family in families.values() if len(family) == 2]
    consumers = graph.consumers() if pairs else {}

    def following(product: Tensor) -> set[Tensor]:
        nodes = [product]
        for node in itertools.islice(nodes, LONGEST_ACTIVATION):
            nodes += [each for each in consumers[node] if OPERATORS[each.op].kind is Kind.ELEMENTWISE]
        return set(nodes)

    return [(first, second) for first, second in pairs if following(first) & following(second)]
