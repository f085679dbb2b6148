"""Makes a pool whose window is its whole input a reduction, which many work-items can share."""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor


def reduce_global_pools(graph: Graph) -> Graph:
    return rewrite(graph, _replace)


def _replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
    if node.op != "pool" or node.attrs["window"] != node.inputs[0].shape[1:-1] or any(map(any, node.attrs["pads"])):
        return None
    return b.reduce(new[node.inputs[0]], node.attrs["combiner"], range(1, node.rank - 1))
