"""Finds softmax(q · k × scale + mask) · v, so that the scores need never be stored."""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of, split_constant
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import is_symbolic

_ABSORBING = -1e30
"""Adding a score to anything this low leaves it as it is, so choosing it and adding it are the same."""


def fuse_attention(graph: Graph, widest_head: int) -> Graph:
    consumers, outputs = graph.consumers(), set(graph.outputs.values())

    def fuse(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "matmul" or node.dtype.kind != "f" or node.dtype.itemsize > 4:
            return None
        weights, value = node.inputs
        inner = [node]
        guarded = _zeroes_nan(weights)
        if guarded:
            inner += [weights, weights.inputs[0]]
            weights = weights.inputs[2]
        if weights.op != "softmax" or weights.attrs["axis"] != node.rank - 1:
            return None
        inner.append(weights)
        scores, masks, scale = weights.inputs[0], [], 1.0
        while found := _masking(scores):
            inner.append(scores)
            masks.append(scores)
            scores = found
        while scores.op in ("mul", "div") and (parts := split_constant(scores)) and (factor := scalar_of(parts[1])):
            inner.append(scores)
            scale, scores = scale * factor if scores.op == "mul" else scale / factor, parts[0]
        if scores.op != "matmul" or scores.shape[:-1] != node.shape[:-1]:
            return None
        inner.append(scores)
        query, key = scores.inputs
        # With a single query there is nothing to gain: its scores are few, and tiles of queries would stand empty.
        features = query.shape[-1], value.shape[-1]
        if query.shape[-2] == 1 or is_symbolic(features) or max(features) > widest_head or value in inner:
            return None
        if any(each in outputs or not set(consumers[each]) <= set(inner) for each in inner[1:]):
            return None
        b.layers = layers_of(*reversed(inner))
        bias = None
        for mask in reversed(masks):
            others = [new[each] for each in mask.inputs if each not in inner]
            if len(others) != len(mask.inputs) - 1:
                return None
            if mask.op == "reshape":
                bias = bias and _regrouped(b, bias, mask)
            elif mask.op == "add":
                bias = others[0] if bias is None else b.add(bias, others[0])
            else:
                bias = b.apply("where", *((bias or 0) if each in inner else new[each] for each in mask.inputs))
        bias = b.with_rank(bias or b.constant(0, node.dtype), node.rank)
        return b.node("attention", [new[query], new[key], new[value], bias], scale=scale, guarded=guarded)

    return rewrite(graph, fuse)


def _regrouped(b: Builder, bias: Tensor, reshape: Tensor) -> Tensor:
    """The bias of scores whose heads are regrouped, as they are around the mask of shifted windows."""
    square = bias.shape[-2:]
    if set(bias.shape[:-2]) <= {1}:
        return b.reshape(bias, (1,) * (reshape.rank - 2) + square)
    return b.reshape(b.broadcast(bias, reshape.inputs[0].shape[:-2] + square), reshape.shape[:-2] + square)


def _zeroes_nan(node: Tensor) -> bool:
    """where(isnan(p), 0, p): how PyTorch's exporter gives zeros for a row that is wholly masked."""
    if node.op != "where":
        return False
    test, zero, weights = node.inputs
    return test.op == "isnan" and test.inputs[0] is weights and scalar_of(zero) == 0


def _masking(node: Tensor) -> Tensor | None:
    """The scores, if the node only masks them or regroups their heads."""
    if _keeps_squares(node):
        return node.inputs[0]
    if node.op == "add":
        candidates = list(node.inputs)
    elif node.op == "where":
        pairs = (node.inputs[1:], node.inputs[:0:-1])
        candidates = [scores for scores, low in pairs if (scalar_of(low) or 0) <= _ABSORBING]
    else:
        return None
    return next((each for each in candidates if each.shape == node.shape and _leads_to_product(each)), None)


def _keeps_squares(node: Tensor) -> bool:
    return node.op == "reshape" and node.shape[-2:] == node.inputs[0].shape[-2:]


def _leads_to_product(node: Tensor, steps: int = 4) -> bool:
    if node.op == "matmul":
        return True
    if _keeps_squares(node):
        return _leads_to_product(node.inputs[0], steps)
    followed = steps > 0 and node.op in ("add", "mul", "div", "where")
    return followed and any(_leads_to_product(each, steps - 1) for each in node.inputs if each.shape == node.shape)
