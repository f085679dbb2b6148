"""Has a CPU enlarge a picture along its innermost axis first, as that step reads one element at a time."""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite, sole_consumers
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import typical


def resamples_innermost(node: Tensor) -> bool:
    return node.op == "resample" and all(extent == 1 for extent in node.shape[node.attrs["axis"] + 1 :])


def resize_innermost_first(graph: Graph) -> Graph:
    if not any(map(resamples_innermost, graph.nodes)):
        return graph
    sole = sole_consumers(graph)

    def swap(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        first = node.inputs[0]
        if not resamples_innermost(node) or first.op != "resample" or first not in sole or node.dtype != "float32":
            return None
        if first.attrs["axis"] >= node.attrs["axis"] or typical(first.size) < typical(first.inputs[0].size):
            return None
        x, *tables = (new[each] for each in first.inputs)
        x = b.node("resample", [x, *(new[each] for each in node.inputs[1:])], **node.attrs)
        return b.node("resample", [x, *tables], **first.attrs)

    return rewrite(graph, swap)
