"""Finds softmax(q · k × scale + mask) · v, so that the scores need never be stored."""

import itertools
from collections.abc import Container, Mapping, Sequence

from clinfer.compiler.passes.few_queries import attend_in_parts, has_few_queries
from clinfer.compiler.passes.masks import express_bands, without_repeats
from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of, sole_consumers, split_constant, with_inputs
from clinfer.graph import Builder, Graph, Shape, Tensor
from clinfer.graph.dims import is_symbolic
from clinfer.graph.operators.attention import ABSORBING, hiding_bias
from clinfer.graph.operators.movement import VIEWS
from clinfer.targets.target import Target

_LONGEST = 12
"""The most operators between the scores' product and their softmax."""


def fuse_attention(graph: Graph, target: Target) -> Graph:
    consumers, outputs, sole = graph.consumers(), set(graph.outputs.values()), sole_consumers(graph)
    widest_head = min(target.local_memory // 128, 256)
    plain_masks: dict[Tensor, Tensor] = {}

    def fuse(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "matmul" or not _is_single_or_half(node):
            return None
        weights, value = node.inputs
        inner, guarded = [node], False
        while _keeps_rows(weights) or _zeroes_nan(weights):
            guards = weights.op == "where"
            inner += [weights, weights.inputs[0]] if guards else [weights]
            weights, guarded = weights.inputs[-1], guarded or guards
        if weights.op != "softmax" or weights.attrs["axis"] != weights.rank - 1:
            return None
        path = _path_to_product(weights.inputs[0])
        if path is None or path[0].shape[:-1] != node.shape[:-1] or not _is_single_or_half(path[0]):
            return None
        inner += [weights, *reversed(path)]
        query, key = path[0].inputs
        features = query.shape[-1], value.shape[-1]
        if is_symbolic(features) or max(features) > widest_head or value in inner or value.dtype != query.dtype:
            return None
        if any(each in outputs or not set(consumers[each]) <= set(inner) for each in inner[1:]):
            return None
        b.layers = layers_of(*reversed(inner))
        found = _scale_and_bias(b, path, new)
        if found is None:
            return None
        factors, bias = found
        few = has_few_queries(query, key)
        (query, first), (key, second) = (_unscaled(b, each, new, sole) for each in (query, key))
        operands = [query, key, new[value], without_repeats(b, bias, plain_masks)]
        attrs = {"scale": factors[0] * first * second, "guarded": guarded} | (
            {"cap": factors[1]} if factors[1:] else {}
        )
        return attend_in_parts(b, operands, attrs, target) if few else b.node("attention", operands, **attrs)

    return express_bands(rewrite(graph, fuse))


def _is_single_or_half(node: Tensor) -> bool:
    return node.dtype.kind == "f" and node.dtype.itemsize <= 4


def _keeps_rows(node: Tensor) -> bool:
    """Whether it only regroups the heads and queries, or changes the precision."""
    if node.op == "cast":
        return _is_single_or_half(node) and _is_single_or_half(node.inputs[0])
    return node.op == "reshape" and node.shape[-1:] == node.inputs[0].shape[-1:]


def _zeroes_nan(node: Tensor) -> bool:
    """where(isnan(p), 0, p): how PyTorch's exporter gives zeros for a row that is wholly masked."""
    if node.op != "where":
        return False
    test, zero, weights = node.inputs
    return test.op == "isnan" and test.inputs[0] is weights and scalar_of(zero) == 0


def _factor(node: Tensor) -> tuple[Tensor, float] | None:
    """(x, c) if the node is x times a number c."""
    parts = split_constant(node) if node.op in ("mul", "div") else None
    number = scalar_of(parts[1]) if parts else None
    return (parts[0], number if node.op == "mul" else 1 / number) if parts and number else None


def _path_to_product(node: Tensor, steps: int = _LONGEST) -> list[Tensor] | None:
    """From a product to the node, through what may scale, cap, mask or regroup scores."""
    if node.op == "matmul":
        return [node]
    sources: Sequence[Tensor] = ()
    if _keeps_rows(node) or node.op == "tanh":
        sources = node.inputs
    elif scaled := _factor(node):
        sources = scaled[:1]
    elif node.op == "add":
        sources = [each for each in node.inputs if each.shape == node.shape]
    elif node.op == "where":
        pairs = (node.inputs[1:], node.inputs[:0:-1])
        hiding = (scores for scores, low in pairs if (scalar_of(low) or 0) <= hiding_bias(node.dtype))
        sources = [each for each in hiding if each.shape == node.shape]
    paths = (_path_to_product(each, steps - 1) for each in sources if steps)
    return next(([*path, node] for path in paths if path), None)


def _scale_and_bias(
    b: Builder, path: Sequence[Tensor], new: Mapping[Tensor, Tensor]
) -> tuple[list[float], Tensor] | None:
    """The factors before and after a cap, and all the masks as one bias. None if they do not come in that order."""
    factors, bias, masks = [1.0], None, [each for each in path if each.op in ("add", "where")]
    for scores, node in itertools.pairwise(path):
        others = [new[each] for each in node.inputs if each not in path]
        if len(others) != len(node.inputs) - 1:
            return None
        if node.op == "reshape":
            bias = bias and _regrouped(b, bias, scores.shape, node.shape)
        elif node.op == "cast":
            continue
        elif node.op == "add":
            bias = others[0] if bias is None else b.add(b.cast(bias, node.dtype), others[0])
        elif node.op == "where":
            condition, low = others
            if (scalar_of(low) or 0) > ABSORBING:
                # Beside other masks, it matters just how low it is.
                if len(masks) > 1:
                    return None
                low = b.constant(ABSORBING, "float32")
            kept = b.cast(bias, low.dtype) if bias else 0
            bias = b.where(condition, *(kept if each is scores else low for each in node.inputs[1:]))
        elif bias or (node.op == "tanh" and factors[1:]):
            return None
        elif scaled := _factor(node):
            factors[-1] *= scaled[1]
        else:
            factors.append(1.0)
    bias = _regrouped(b, bias, path[-1].shape, path[0].shape) if bias else b.constant(0, path[0].dtype)
    return factors, b.with_rank(bias, path[0].rank)


def _regrouped(b: Builder, bias: Tensor, old: Shape, new: Shape) -> Tensor:
    """The bias of scores that are reshaped, as they are around the mask of shifted windows or of grouped heads."""
    if old == new:
        return bias
    kept = 2 if old[-2:] == new[-2:] else 1
    last = bias.shape[-kept:]
    if set(bias.shape[:-kept]) <= {1}:
        return b.reshape(bias, (1,) * (len(new) - kept) + last)
    return b.reshape(b.broadcast(bias, old[:-kept] + last), new[:-kept] + last)


def _unscaled(b: Builder, x: Tensor, new: Mapping[Tensor, Tensor], sole: Container[Tensor]) -> tuple[Tensor, float]:
    """The queries or keys without a factor, and the factor. PyTorch's exporter gives each half of the scale."""
    views, node = [], x
    while node.op in VIEWS and node in sole:
        views.append(node)
        node = node.inputs[0]
    scaled = _factor(node) if node in sole else None
    if scaled is None:
        return new[x], 1.0
    plain = new[scaled[0]]
    for view in reversed(views):
        plain = with_inputs(b, view, [plain])
    return plain, scaled[1]
