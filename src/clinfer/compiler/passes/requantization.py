"""Makes rounding to bytes cheap: one multiplication, and a `quantize` whose bounds take in the activation's."""

import math
from collections.abc import Container, Mapping

import numpy as np

from clinfer.compiler.passes.quantization import dequantized_from, number_in, quantized_from, rounded_from
from clinfer.compiler.passes.rewrite import layers_of, rewrite, sole_consumers, split_constant, with_inputs
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.operators import OPERATORS, Kind

_LONGEST = 8
"""The most operators between a quantization and the constant factors that take in its scale."""


def cheapen_requantization(graph: Graph) -> Graph:
    if not any(map(rounded_from, graph.nodes)):
        return graph
    sole, inexact = sole_consumers(graph), _inexact(graph)

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if not (rounded := rounded_from(node)):
            return None
        (steps, zero), limits = rounded, np.iinfo(node.dtype)
        low, high, steps = float(limits.min - zero), float(limits.max - zero), new[steps]
        if found := quantized_from(node):
            x, scale = found[0], found[1].scale
            while x.op in ("max", "min") and (bound := number_in(x, x.op)) is not None and not math.isnan(bound):
                b.layers = tuple(dict.fromkeys((*x.layers, *b.layers)))
                bound = min(max(bound / scale, low), high)
                low, high, x = (bound, high, x.inputs[0]) if x.op == "max" else (low, bound, x.inputs[0])
            if x in inexact:
                steps = _absorbed(b, x, scale, new, sole) or b.mul(new[x], 1 / scale)
            else:
                steps = b.div(new[x], scale)
        return b.node("quantize", [steps], dtype=node.dtype, zero=zero, low=round(low) + zero, high=round(high) + zero)

    return rewrite(graph, replace)


def _inexact(graph: Graph) -> set[Tensor]:
    """What follows from a sum or a dequantization. Runtimes differ in its last bit, so dividing settles no tie."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        sums = node.inputs and OPERATORS[node.op].kind in (Kind.CONTRACTION, Kind.REDUCTION)
        rounds = (sums and node.attrs.get("combiner", "sum") == "sum") or dequantized_from(node)
        if rounds or found.intersection(node.inputs):
            found.add(node)
    return found


def _absorbed(
    b: Builder, x: Tensor, scale: float, new: Mapping[Tensor, Tensor], sole: Container[Tensor], steps: int = _LONGEST
) -> Tensor | None:
    """x / scale, if the constants that x is made with can take in the division."""
    if x.op == "mul" and (parts := split_constant(x)):
        terms: list[Tensor | None] = [new[parts[0]], b.div(parts[1], scale)]
    elif x.constant is not None:
        return b.div(x, scale)
    elif x.op in ("add", "sub", "reshape", "transpose") and x in sole and steps:
        terms = [_absorbed(b, each, scale, new, sole, steps - 1) for each in x.inputs]
    else:
        return None
    if None in terms:
        return None
    layers, b.layers = b.layers, layers_of(x)
    result = with_inputs(b, x, [each for each in terms if each])
    b.layers = layers
    return result
