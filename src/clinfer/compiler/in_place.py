"""Removes the kernels that only join or move the results of others, which then store straight into the target.

A part that has other readers too is stored only there, if they can read it as a slice. Otherwise it is stored twice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from clinfer.compiler.fusion import MOST_BUFFERS, Group, is_stack
from clinfer.compiler.routes import Route, routes_to
from clinfer.graph import DType, Tensor
from clinfer.kernels.sizes import divides

MOST_STORES = 16
"""Along routes, for each element of a kernel."""
SHARED_ALIGNMENT = 8
"""A part is read where it lies in a concatenation if its rows there begin at multiples of so many elements."""


def write_in_place(
    groups: Sequence[Group], results: Collection[Tensor], storage: Callable[[Tensor], DType]
) -> list[Group]:
    """The groups that remain. They gain routes and homes, and may lose outputs."""
    writers = {x: group for group in groups if group.stores_elements for x in group.outputs}
    readers: dict[Tensor, set[Group]] = defaultdict(set)
    plain = set(results)
    for group in groups:
        for x in group.inputs:
            readers[x].add(group)
        if not group.is_kernel or is_stack(group.anchor):
            plain.update(group.inputs)

    def is_home(route: Route) -> bool:
        return route.target not in plain and storage(route.source) == storage(route.target) and _is_slice(route)

    remaining = []
    for group in reversed(groups):
        for x in [each for each in group.outputs if each in writers and each not in plain]:
            home = next((each for each in group.routes if each.source is x and is_home(each)), None)
            if home or not readers[x]:
                group.outputs.remove(x)
            if home:
                for reader in readers[x]:
                    reader.homes[x] = home
        earlier = _handed_back(group, writers, results)
        if earlier is None:
            remaining.append(group)
            continue
        for route in earlier:
            writers[route.source].routes.append(route)
            readers[route.source].discard(group)
        writers[earlier[-1].source].absorbed += group.layers
    return remaining[::-1]


def _handed_back(group: Group, writers: dict[Tensor, Group], results: Collection[Tensor]) -> list[Route] | None:
    """The routes by which earlier kernels can do all of the group's stores, if there are such."""
    if not group.is_kernel:
        return None
    inside, earlier = group.members.keys() | group.inlined.keys(), []
    for store in group.stores:
        routes = routes_to(store.source, inside)
        if routes is None or any(each.source not in writers for each in routes):
            return None
        earlier += [each.then(store) for each in routes]
    if not all(each.is_short and (each.keeps_vectors or each.target in results) for each in earlier):
        return None
    for writer in {writers[each.source] for each in earlier}:
        routes = [*writer.routes, *(each for each in earlier if writers[each.source] is writer)]
        crowded = len(writer.inputs) + len(writer.outputs) + len(routes) > MOST_BUFFERS
        if crowded or sum(each.copies for each in routes) > MOST_STORES:
            return None
    return earlier


def _is_slice(route: Route) -> bool:
    """Whether the source can be read back from the target, in vectors as wide as from memory of its own."""
    for old, move in route.stages:
        if move.op not in ("insert", "reshape"):
            return False
        for axis, start in enumerate(move.numbers):
            row = math.prod(old[axis + 1 :])
            ends = (start * row, old[axis] * row, move.shape[axis] * row)
            if old[axis] != move.shape[axis] and not all(divides(SHARED_ALIGNMENT, each) for each in ends):
                return False
    return True
