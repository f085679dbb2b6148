"""Shortens the way from an integer product's sums to bytes: a multiply-add for each term, and one offset for all.

On tensor cores that way takes longer than the product. The offset takes in the bias and every zero point.
That moves a few ties, so it is for half precision alone.
"""

from collections.abc import Container, Iterator, Mapping

import numpy as np

from clinfer.compiler.passes.integer_products import cannot_overflow
from clinfer.compiler.passes.rewrite import layers_of, rewrite, sole_consumers, split_constant
from clinfer.graph import Builder, Graph, Tensor

_DEEPEST = 8


def shorten_byte_tails(graph: Graph) -> Graph:
    sole, rounded_sums = sole_consumers(graph), set[Tensor]()

    def shorten(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "quantize" or node.inputs[0].dtype != np.float32:
            return None
        passed: list[Tensor] = []
        parts = list(_terms(b, node.inputs[0], b.constant(1, np.float64), sole, passed))
        terms = sorted(((x, factor) for x, factor in parts if x), key=lambda term: not _is_sums(term[0]))
        if not all(x.shape == node.shape and x.dtype.kind in "iu" for x, _ in terms):
            return None
        if _is_sums(terms[0][0]):
            rounded_sums.add(node)
        elif not any(x in rounded_sums for x, _ in terms):
            return None
        total = b.constant(node.attrs["zero"], np.float64)
        for constant in (factor for x, factor in parts if x is None):
            total = b.add(total, constant)
        b.layers, total = layers_of(*reversed(passed), node), b.cast(total, np.float32)
        for x, factor in terms:
            total = b.add(b.mul(b.cast(new[x], np.float32), b.cast(factor, np.float32)), total)
        return b.node("quantize", [total], **{**node.attrs, "zero": 0})

    return rewrite(graph, shorten)


def _is_sums(x: Tensor) -> bool:
    return x.op in ("conv", "matmul") and x.dtype == np.int32 and bool(x.inputs[1].constant) and cannot_overflow(x)


def _terms(
    b: Builder, x: Tensor, factor: Tensor, sole: Container[Tensor], passed: list[Tensor], depth: int = 0
) -> Iterator[tuple[Tensor | None, Tensor]]:
    """`x × factor` as a sum of tensors times constants, where None stands for 1. `passed` gets the nodes in between."""
    parts = split_constant(x)
    is_float = x.dtype == np.float32
    if x.constant is not None:
        yield None, b.mul(b.cast(x, np.float64), factor)
        return
    if depth == _DEEPEST or (parts and parts[1].size != parts[1].shape[-1]):
        inner = []
    elif x.op == "cast" and is_float and x.inputs[0].dtype.kind in "iu":
        inner = [(x.inputs[0], factor)]
    elif x.op == "mul" and is_float and parts:
        inner = [(parts[0], b.mul(b.cast(parts[1], np.float64), factor))]
    elif x.op in ("add", "sub") and ((parts and _is_sums(parts[0])) or (is_float and (parts or x in sole))):
        inner = [(x.inputs[0], factor), (x.inputs[1], factor if x.op == "add" else b.mul(factor, -1))]
    else:
        inner = []
    if not inner:
        yield x, factor
    passed += [x] * bool(inner)
    for each, times in inner:
        yield from _terms(b, each, times, sole, passed, depth + 1)
