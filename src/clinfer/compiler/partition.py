"""A graph after the passes, cut into kernels, control flow and steps on the host, with its tensors' stored types."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from clinfer.compiler.byte_stores import store_bytes
from clinfer.compiler.describe import Fused, describe
from clinfer.compiler.fusion import Group, fuse, stored, writes_in_place
from clinfer.compiler.in_place import write_in_place
from clinfer.compiler.options import Options
from clinfer.compiler.passes import optimise
from clinfer.compiler.passes.bfloat_weights import bfloat_weights
from clinfer.compiler.passes.byte_tails import shorten_byte_tails
from clinfer.compiler.passes.caches import CacheUse
from clinfer.compiler.passes.control_copies import copy_for_control
from clinfer.compiler.passes.expand_weights import expand_weights
from clinfer.compiler.passes.few_filters import group_pixels
from clinfer.compiler.passes.fixed_point import round_once, shorten_sums
from clinfer.compiler.passes.groups import widen_groups
from clinfer.compiler.passes.integer_products import use_integer_products
from clinfer.compiler.passes.narrow_operands import extremes, narrow_operands
from clinfer.compiler.passes.narrow_weights import narrow_weights
from clinfer.compiler.passes.norms import fold_norms
from clinfer.compiler.passes.precision import beyond_half, fits_half, halvable
from clinfer.compiler.passes.requantization import cheapen_requantization
from clinfer.compiler.passes.rewrite import Verdict
from clinfer.compiler.passes.shared_layout import share_layouts
from clinfer.compiler.passes.split_longs import split_longs
from clinfer.compiler.passes.split_weights import split_weights
from clinfer.compiler.passes.stems import regroup_stems
from clinfer.compiler.passes.winograd import use_integer_winograd
from clinfer.compiler.passes.zero_points import move_zero_points
from clinfer.compiler.support import refusal
from clinfer.graph import DType, Graph, Tensor
from clinfer.graph.operators.control import bodies_of
from clinfer.kernels import Target
from clinfer.kernels.rings import has_rings

HALF: DType = np.dtype(np.float16)


@dataclass(frozen=True)
class Partition:
    """The groups of one graph in the order in which they run, and the partitions of the bodies inside it."""

    graph: Graph
    groups: list[Group]
    kernels: dict[Group, Fused]
    bodies: dict[Group, tuple[Partition, ...]]
    narrowed: dict[Tensor, DType]
    """The tensors that are stored in fewer bits than their type has."""
    caches: Sequence[CacheUse] = ()
    exact: Collection[Tensor] = ()
    """The weights that lose nothing by being narrowed."""

    @property
    def halved(self) -> set[Tensor]:
        return {tensor for tensor, dtype in self.narrowed.items() if dtype == HALF and tensor not in self.exact}

    def storage(self, tensor: Tensor) -> DType:
        return _storage(self.narrowed, tensor)

    def each_group(self) -> Iterator[tuple[Partition, Group]]:
        """Those of the bodies too, each after its loop or branch."""
        for group in self.groups:
            yield self, group
            for body in self.bodies.get(group, ()):
                yield from body.each_group()

    def each_kernel(self) -> list[Fused]:
        return [owner.kernels[group] for owner, group in self.each_group() if group.is_kernel]


def _storage(narrowed: Mapping[Tensor, DType], tensor: Tensor) -> DType:
    return narrowed.get(tensor, tensor.dtype)


def lowered(graph: Graph, options: Options, target: Target, verdict: Verdict = operator.call) -> Graph:
    """After all the passes that change what is computed."""
    across_layers = options.backends.device == "fused"
    if across_layers:
        graph = cheapen_requantization(use_integer_products(graph, target.left_bytes[0]))
        graph = shorten_sums(graph)
    graph = round_once(graph) if target.cpu else graph
    graph = share_layouts(expand_weights(graph), options.is_decoder)
    graph = optimise(
        graph,
        across_layers,
        target,
        winograd=target.fast_local_memory and across_layers and options.precision == "fp32",
    )
    if target.cpu and across_layers and not (target.byte_product or target.byte_dots):
        graph = use_integer_winograd(graph, verdict)
    if target.cpu and across_layers:
        graph = group_pixels(graph, target.lanes)
    graph = widen_groups(graph, target, options.half)
    graph = move_zero_points(graph, target.left_bytes)
    if target.warp_groups and across_layers:
        graph = regroup_stems(graph, options.half)
    if target.approximations and across_layers and options.half:
        graph = shorten_byte_tails(graph)
    return split_weights(graph, min(target.max_weights, target.max_allocation))


def partition(
    graph: Graph,
    options: Options,
    target: Target,
    verdict: Verdict = operator.call,
    moving: Collection[Tensor] | None = None,
    caches: Sequence[CacheUse] = (),
) -> Partition:
    """`moving` is given for a body: those of its inputs whose place changes from round to round."""
    graph = copy_for_control(lowered(graph, options, target, verdict), moving is not None, moving or ())
    across_layers = options.backends.device == "fused"
    graph = graph if target.longs else split_longs(graph)
    refuses = partial(refusal, doubles=target.doubles, max_allocation=target.max_allocation, longs=target.longs)
    halves, large = _halves(graph, options, target, verdict) if options.half else (set(), set())
    row_sums: set[Tensor] = set()
    if options.half and across_layers and has_rings(target):
        edges = {*graph.inputs.values(), *map(stored, graph.outputs.values())}
        graph, row_sums = fold_norms(graph, halves - edges)
        if row_sums:
            halves, large = _halves(graph, options, target, verdict)
    groups = fuse(graph, refuses, across_layers, target, row_sums)
    exact = narrow_weights(graph, target, verdict) if target.cpu and not options.half else {}
    narrowed = exact | (bfloat_weights(graph, options.keep_fp32) if options.bfloat16 else {})
    narrowed |= dict.fromkeys(halves, HALF)
    narrowed |= narrow_operands(graph, partial(verdict, extremes), target)
    elsewhere = (tensor for group in groups if not group.is_kernel for tensor in (*group.inputs, *group.members))
    for tensor in elsewhere:
        narrowed.pop(tensor, None)
    halved = _halved_caches(graph, caches, narrowed, large)
    for tensor in (*graph.inputs.values(), *map(stored, graph.outputs.values())):
        narrowed.pop(tensor, None)
    narrowed |= dict.fromkeys(halved, HALF)
    if across_layers:
        groups = store_bytes(groups, {*map(stored, graph.outputs.values())}, partial(_storage, narrowed))
    if writes_in_place(target, across_layers):
        groups = write_in_place(groups, {*map(stored, graph.outputs.values())}, partial(_storage, narrowed))

    kernels = {group: describe(group, partial(_storage, narrowed), large) for group in groups if group.is_kernel}
    bodies = {}
    for group in groups:
        if group.is_control:
            count = group.anchor.attrs.get("states", 0) + group.anchor.attrs.get("scanned", 0)
            bodies[group] = tuple(
                partition(body, options, target, verdict, list(body.inputs.values())[:count])
                for body in bodies_of(group.anchor)
            )
    return Partition(graph, groups, kernels, bodies, narrowed, caches, exact)


def _halves(graph: Graph, options: Options, target: Target, verdict: Verdict) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that may be stored in half precision, and those that are too large for it."""
    large = beyond_half(graph, partial(verdict, fits_half), not target.cpu)
    return halvable(graph, options.keep_fp32, large, target.matrix_instructions), large


def _halved_caches(
    graph: Graph, caches: Sequence[CacheUse], narrowed: Mapping[Tensor, DType], large: Collection[Tensor]
) -> list[Tensor]:
    """A cache's two ends are one piece of memory, so both are stored in half precision or neither."""
    halved = []
    for cache in caches:
        ends = [x for x in (graph.inputs.get(cache.input), graph.outputs.get(cache.output)) if x is not None]
        if all(narrowed.get(x) == HALF and not any(each in large for each in x.inputs) for x in ends):
            halved += ends
    return halved
