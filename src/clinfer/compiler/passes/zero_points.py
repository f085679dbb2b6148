"""Takes the zero point out of a quantized product, so that its left operand is a plain byte.

(u + c) · W is u · W + c · ΣW, exactly, if padding is -c.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from clinfer.compiler.passes.quantization import BYTES
from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of, split_constant, with_inputs
from clinfer.graph import Builder, Constant, Graph, Tensor
from clinfer.graph.operators.elementwise import broadcast_shape
from clinfer.graph.operators.movement import VIEWS


def move_zero_points(graph: Graph, left_bytes: Sequence[str]) -> Graph:
    """`left_bytes` are the types that the target's products take."""
    corrected: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def move(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op == "add" and (parts := split_constant(node)) and parts[0] in corrected:
            product, correction = corrected[parts[0]]
            if correction.constant is None or parts[1].constant is None:
                return None
            # A recipe, like the correction itself: compiling must not read the weights.
            shape, sources = broadcast_shape(correction.shape, parts[1].shape), (correction.constant, parts[1].constant)
            return b.add(product, b.constant(Constant(shape, node.dtype, np.add, sources, "corrected bias")))
        if node.op not in ("conv", "matmul") or node.dtype != np.int32 or node.inputs[1].constant is None:
            return None
        if not (moved := _without_zero_point(b, node, new[node.inputs[0]], new[node.inputs[1]], left_bytes)):
            return None
        corrected[node] = moved
        return b.add(*moved)

    return rewrite(graph, move)


def _without_zero_point(
    b: Builder, node: Tensor, left: Tensor, weights: Tensor, left_bytes: Sequence[str]
) -> tuple[Tensor, Tensor] | None:
    """The product of the bytes, and what must be added to it."""
    views = []
    while left.op in VIEWS:
        views.append(left)
        left = left.inputs[0]
    wide, zero = left.inputs if left.op in ("add", "sub") else (left, b.constant(0, np.int32))
    if wide.op != "cast" or wide.inputs[0].dtype.name not in BYTES or zero.size != 1:
        return None
    stored, attrs = wide.inputs[0], dict(node.attrs)
    byte = np.iinfo(stored.dtype if stored.dtype.name in left_bytes else np.dtype(left_bytes[0]))
    lift = byte.min - np.iinfo(stored.dtype).min
    shift = b.sub(b.reshape(b.apply("neg", zero) if left.op == "sub" else zero, ()), lift)
    known = scalar_of(shift)
    if known == 0 and not lift:
        return None
    shape = left.shape
    if node.op == "conv" and known is not None and not views and _is_padded_with(stored, -known - lift):
        more, b.layers = stored.attrs["pads"][1:-1], layers_of(node, stored)
        attrs["pads"] = tuple((own[0] + new[0], own[1] + new[1]) for own, new in zip(attrs["pads"], more, strict=True))
        stored, shape = stored.inputs[0], stored.inputs[0].shape
    if node.op == "conv" and any(map(any, attrs["pads"])):
        if known is None or not byte.min <= -known <= byte.max:
            return None
        attrs |= {"fill": -int(known)} if known else {}
    if [each.op for each in views] == ["transpose"] and stored.shape == shape:
        stored = with_inputs(b, views.pop(), [stored])
        shape = stored.shape
    # A node of its own, which only products read: so it is always stored as bytes.
    moved = b.cast(stored, np.int32)
    moved = b.reshape(b.add(moved, lift) if lift else moved, shape)
    for view in reversed(views):
        moved = with_inputs(b, view, [moved])
    axes = range(weights.rank - 1) if node.op == "conv" else [weights.rank - 2]
    product = Tensor(node.op, (moved, weights), attrs, node.shape, node.dtype, b.layers)
    # A constant shift goes inside the sum, which then stays a recipe.
    sums = b.reduce(b.mul(weights, shift) if shift.constant else weights, "sum", axes)
    return product, sums if shift.constant else b.mul(sums, shift)


def _is_padded_with(x: Tensor, value: float) -> bool:
    """Along its spatial axes alone."""
    if x.op != "pad" or x.attrs["mode"] != "constant":
        return False
    return scalar_of(x.inputs[1]) == value and not any(x.attrs["pads"][0] + x.attrs["pads"][-1])
