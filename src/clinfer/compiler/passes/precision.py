"""Decides which tensors may be stored in half precision. Sums stay in single precision throughout."""

import math
from collections.abc import Callable, Collection

import numpy as np

from clinfer.compiler.passes.rewrite import scalar_of
from clinfer.graph import Constant, Graph, Tensor
from clinfer.graph.constant import SMALL
from clinfer.graph.dims import is_symbolic, typical
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.packed import Packed

LARGEST_HALF = float(np.finfo(np.float16).max)

_GROWING = ("exp", "expm1", "pow", "sinh", "cosh", "tan", "scan", "dims")
_TAMING = ("tanh", "sigmoid", "erf", "sin", "cos", "log", "log1p", "sign", "atan", "merge_attention")
_NEEDING_DIGITS = ("sin", "cos", "floor", "ceil", "round", "round_away", "mod", "fmod")


def fits_half(constant: Constant) -> bool:
    if isinstance(constant, Packed):
        return constant.matrix.largest() <= LARGEST_HALF
    return all(max(-float(each.min()), float(each.max())) <= LARGEST_HALF for each in constant.pieces())


def beyond_half(graph: Graph, fits: Callable[[Constant], bool], small_averages: bool) -> set[Tensor]:
    """The tensors that may exceed half's range: sums, powers, extents, masks and what follows from them.

    With `small_averages`, an average of pixels is no larger than they are, so the products after it can be of halves.
    """
    large: set[Tensor] = set()
    for node in graph.nodes:
        if node.dtype == np.float32 and _may_be_large(node, large, fits):
            averaged = _averaged(node) if small_averages else None
            large.update([node] * (averaged is None or averaged in large))
    return large


def _averaged(node: Tensor) -> Tensor | None:
    """The picture, if the node divides a sum of its pixels by at least their number."""
    factor = scalar_of(node.inputs[1]) if node.op in ("mul", "div") else None
    if factor is None:
        return None
    x, count = node.inputs[0], 1
    while x.attrs.get("combiner") == "sum" and x.op in ("pool", "reduce") and x.rank > 3:
        if {0, x.rank - 1} & {*x.attrs.get("axes", ())}:
            return None
        count *= math.prod(x.attrs.get("window") or [x.inputs[0].shape[axis] for axis in x.attrs["axes"]])
        x = x.inputs[0]
    if x is node.inputs[0] or is_symbolic(count):
        return None
    return x if (abs(factor) >= count if node.op == "div" else abs(factor) * count <= 1 + 1e-6) else None


def halvable(graph: Graph, kept_layers: Collection[str], large: set[Tensor], all_matrices: bool) -> set[Tensor]:
    """Left out are the large tensors, positions and angles, named layers, small constants and those of integer sums.

    With `all_matrices`, a product's weights are halved however few they are, as tensor cores take no others.
    """
    exact: set[Tensor] = set()
    kept: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.op in _NEEDING_DIGITS or (node in exact and _passes_values_on(node)):
            exact.update(node.inputs)
        if _rescales_sums(node):
            kept.add(node.inputs[1])
        if node.op == "add" and _rescales_sums(node.inputs[0]) and node.inputs[1].constant:
            kept.add(node.inputs[1])
        if any(layer.name in kept_layers for layer in node.layers):
            kept.update((node, *node.inputs))
            kept.update(each.inputs[0] for each in node.inputs if each.op == "reshape")
    # Nothing is saved on these, and a lone number is often a scale that is too tiny for half precision.
    small = {node for node in graph.nodes if (node.size <= SMALL if node.constant else node.size == 1)}
    if all_matrices:
        weights = (node.inputs[1] for node in graph.nodes if node.op in ("conv", "matmul"))
        small -= {each for each in weights if min(map(typical, each.shape[-2:])) > 1}
    return {node for node in graph.nodes if node.dtype == np.float32} - large - exact - kept - small


def _passes_values_on(node: Tensor) -> bool:
    return bool(node.inputs) and OPERATORS[node.op].kind in (Kind.ELEMENTWISE, Kind.MOVEMENT)


def _is_product(node: Tensor) -> bool:
    """Whether it is a product by a matrix of weights, written as a sum."""
    if node.attrs.get("combiner") != "sum" or node.attrs.get("axes") != (1,) or node.inputs[0].op != "mul":
        return False
    x, weights = node.inputs[0].inputs
    return node.rank == 3 and weights.constant is not None and x.shape[2] == 1 and 1 not in weights.shape[1:]


def _rescales_sums(node: Tensor) -> bool:
    """Whether it makes floats of an integer product's sums. Those are then as large as a float product's."""
    if node.op != "mul" or node.inputs[0].op != "cast" or node.inputs[1].constant is None:
        return False
    total = node.inputs[0].inputs[0]
    while total.op == "add":
        total = total.inputs[0]
    return total.op in ("conv", "matmul") and total.dtype == np.int32


def _may_be_large(node: Tensor, large: set[Tensor], fits: Callable[[Constant], bool]) -> bool:
    if node.constant is not None:
        return bool(node.size) and not fits(node.constant)
    if _is_product(node) or _rescales_sums(node):
        return False
    computed = [each for each in node.inputs if each.constant is None]
    if node.op in _GROWING or node.attrs.get("combiner") in ("sum", "prod") or node.attrs.get("parts", 1) > 1:
        return True
    if node.op == "cast":
        return node.inputs[0].dtype.kind in "iuf" and node.inputs[0].dtype.itemsize > 2
    if node.op in ("mul", "div", "matmul") and len(computed) == 2:
        # Squares and scores grow. Other products of two computed tensors are how large values get normalised.
        return computed[0] is computed[1] or (node.op == "matmul" and computed[0] not in large)
    spreads = node.op not in _TAMING and (_passes_values_on(node) or node.op in ("reduce", "pool", "scatter"))
    return spreads and any(each in large for each in node.inputs)
