"""Keeps attention's masks as expressions, which its kernels evaluate where they need them."""

from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.rewrite import rewrite, with_inputs
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.operators.movement import VIEWS

_LOGIC = ("where", "not", "and", "or", "xor", "equal", "less", "less_equal")
_CHEAP = (*VIEWS, *_LOGIC, "iota", "dims", "pad", "cast", "bitcast", "add", "sub", "mul", "neg", "max", "min")
_MOST_NODES = 64
_MOST_SOURCES = 12


def mask_expressions(graph: Graph) -> set[Tensor]:
    """The nodes that make a mask from positions, lengths and flags. However many layers share it, none is stored."""
    found: set[Tensor] = set()
    for bias in {node.inputs[3] for node in graph.nodes if node.op == "attention"}:
        seen, inside = [bias], []
        for node in seen:
            if _is_cheap(node):
                inside.append(node)
                seen += [each for each in dict.fromkeys(node.inputs) if each not in seen]
                if len(inside) > _MOST_NODES:
                    break
        sources = [each for each in seen if each not in inside and (each.constant is None or each.size > 1)]
        if len(inside) <= _MOST_NODES and len(sources) <= _MOST_SOURCES:
            found.update(inside)
    return found


def _is_cheap(node: Tensor) -> bool:
    if node.op == "gather":  # of rows, such as those of the present positions
        source, indices = node.inputs
        return node.attrs["axis"] < source.rank - 1 and source.shape[-1] != 1 and indices.size in (1, *indices.shape)
    return node.op in _CHEAP or (node.op == "concat" and len(set(node.inputs)) <= 2)


def without_repeats(b: Builder, mask: Tensor, known: dict[Tensor, Tensor], steps: int = 8) -> Tensor:
    """The mask with an extent of 1 along the axes that only repeat it. Exporters spread one over all the queries, and
    write one even where nothing is hidden."""
    if mask not in known:
        known[mask] = mask
        if mask.constant is not None and mask.size > 1:
            values = mask.constant.array()
            for axis in range(mask.rank):
                values = first if (values == (first := values.take([0], axis))).all() else values
            known[mask] = mask if values.shape == mask.shape else b.constant(values, mask.dtype)
        elif steps and mask.op == "broadcast":
            known[mask] = without_repeats(b, mask.inputs[0], known, steps - 1)
        elif steps and mask.op in _CHEAP and OPERATORS[mask.op].kind is Kind.ELEMENTWISE:
            inputs = [without_repeats(b, each, known, steps - 1) for each in mask.inputs]
            known[mask] = mask if tuple(inputs) == mask.inputs else b.node(mask.op, inputs, **mask.attrs)
    return known[mask]


def express_bands(graph: Graph) -> Graph:
    """Replaces the constant triangles and bands in masks, which fixed extents and older exporters leave."""
    masks = mask_expressions(graph)
    bands: dict[Tensor, Tensor | None] = {}

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        first = 3 if node.op == "attention" else 0 if node in masks else len(node.inputs)
        for each in node.inputs[first:]:
            if each not in bands:
                bands[each] = _band(b, each)
        if not any(map(bands.get, node.inputs[first:])):
            return None
        return with_inputs(b, node, [(at >= first and bands[x]) or new[x] for at, x in enumerate(node.inputs)])

    return rewrite(graph, replace)


def _band(b: Builder, x: Tensor) -> Tensor | None:
    """An expression for a constant that changes at most twice as a key gets further ahead of a query."""
    if x.constant is None or x.rank < 2 or min(x.shape[-2:]) < 2:
        return None
    queries, keys = x.shape[-2:]
    squares = x.constant.array().reshape(-1, queries, keys)
    diagonals = np.concatenate([squares[0, ::-1, 0], squares[0, 0, 1:]])
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(changes) not in (1, 2):
        return None
    if not (squares == np.lib.stride_tricks.sliding_window_view(diagonals, keys)[::-1]).all():
        return None
    ahead = b.sub(b.along(_counting(b, keys), -1, x.rank), b.along(_counting(b, queries), -2, x.rank))
    result = b.constant(diagonals[0])
    for change in changes:
        result = b.where(b.apply("less", ahead, int(change) - queries + 1), result, b.constant(diagonals[change]))
    return b.broadcast(result, x.shape)


def _counting(b: Builder, count: int) -> Tensor:
    """Unlike the builder's own range, it is not folded into a constant."""
    return Tensor("iota", (b.constant(0, np.int32),), {"shape": (count,)}, (count,), np.dtype(np.int32), b.layers)
