"""Rewrites of a graph, one a file. Constants and shape arithmetic are already folded by the builder. Internal."""

from clinfer.compiler.passes.attention import fuse_attention
from clinfer.compiler.passes.concatenations import nest_concatenations
from clinfer.compiler.passes.crops import sink_crops
from clinfer.compiler.passes.excitation import shorten_excitations
from clinfer.compiler.passes.forwarding import forward_new_entries
from clinfer.compiler.passes.global_pooling import reduce_global_pools
from clinfer.compiler.passes.group_norm import split_group_axes
from clinfer.compiler.passes.layout import sink_transposes
from clinfer.compiler.passes.long_reductions import reduce_by_lines
from clinfer.compiler.passes.lowering import lower
from clinfer.compiler.passes.padding import fold_padding
from clinfer.compiler.passes.resizes import resize_innermost_first
from clinfer.compiler.passes.scaling import fold_scaling
from clinfer.compiler.passes.siblings import merge_siblings
from clinfer.compiler.passes.slices import hoist_slices
from clinfer.compiler.passes.stacking import stack_evenly
from clinfer.compiler.passes.winograd import use_winograd
from clinfer.compiler.window_fusion import shares_sums
from clinfer.graph import Graph
from clinfer.targets.target import Target

__all__ = ["optimise"]


def optimise(graph: Graph, across_layers: bool, target: Target, winograd: bool = False) -> Graph:
    """Without `across_layers`, every layer of the model stays apart."""
    if across_layers:
        graph = hoist_slices(graph)
        # A projection that is scaled, as some models' queries are, can join its siblings once that is folded.
        graph = fuse_attention(merge_siblings(graph if target.cpu else fold_scaling(graph)), target)
    graph = sink_transposes(split_group_axes(graph))
    if across_layers:
        graph = fold_scaling(fold_padding(graph))
    if across_layers and not target.cpu:
        graph = nest_concatenations(sink_crops(graph))
    graph = reduce_global_pools(graph)
    if across_layers and shares_sums(target):
        graph = shorten_excitations(graph)
    graph = stack_evenly(lower(use_winograd(graph, not target.cpu) if winograd else graph))
    return resize_innermost_first(reduce_by_lines(graph)) if target.cpu else forward_new_entries(graph)
