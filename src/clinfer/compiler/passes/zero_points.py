"""Takes the zero point out of a quantized product, so that its left operand is an unsigned byte as VNNI wants it.

(u + c) · W is u · W + c · ΣW, exactly. Padding would have to be -c, so padded convolutions stay as they are.
"""

from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.rewrite import rewrite, scalar_of, with_inputs
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.operators.movement import VIEWS


def move_zero_points(graph: Graph) -> Graph:
    return rewrite(graph, _move)


def _move(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    if node.op not in ("conv", "matmul") or node.dtype != np.int32 or node.inputs[1].constant is None:
        return None
    if node.op == "conv" and (node.attrs["groups"] != 1 or any(map(any, node.attrs["pads"]))):
        return None
    left, weights = (new[each] for each in node.inputs)
    views = []
    while left.op in VIEWS:
        views.append(left)
        left = left.inputs[0]
    wide, zero = left.inputs if left.op in ("add", "sub") else (left, b.constant(0, np.int32))
    if wide.op != "cast" or wide.inputs[0].dtype.name not in ("int8", "uint8") or zero.size != 1:
        return None
    lift = -np.iinfo(wide.inputs[0].dtype).min
    shift = b.sub(b.reshape(b.apply("neg", zero) if left.op == "sub" else zero, ()), lift)
    if scalar_of(shift) == 0:
        return None
    unsigned = b.reshape(b.add(wide, lift) if lift else wide, left.shape)
    for view in reversed(views):
        unsigned = with_inputs(b, view, [unsigned])
    axes = range(weights.rank - 1) if node.op == "conv" else [weights.rank - 2]
    # A constant shift goes inside the sum, which then stays a recipe: compiling must not read the weights.
    sums = b.reduce(b.mul(weights, shift) if shift.constant else weights, "sum", axes)
    return b.add(with_inputs(b, node, [unsigned, weights]), sums if shift.constant else b.mul(sums, shift))
