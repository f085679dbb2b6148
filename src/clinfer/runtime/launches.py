"""Builds a blueprint's programs and binds their arguments, joining short kernels into chains where that pays."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from clinfer.backends.fusion import Group
from clinfer.kernels import chain
from clinfer.opencl import Buffer, Launch, Program
from clinfer.runtime.binding import Place, bind
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.scheduling import Scheduled

SHORTEST_CHAIN = 4
# Beyond these, for each compute unit, a kernel outlasts its launch and is better off with the whole GPU's occupancy.
MOST_CHAINED_FLOPS = 2_000_000
MOST_CHAINED_TENSOR_FLOPS = 8_000_000
MOST_CHAINED_BYTES = 64_000


@dataclass
class Stretch:
    """Launches, then the groups that the host computes before the next launch."""

    groups: list[Group] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    on_host: list[Group] = field(default_factory=list)
    may_fault: bool = False


class Binder:
    """Holds a plan's weights on the device."""

    def __init__(self, blueprint: Blueprint, scheduled: Mapping[Group, Scheduled], compiler: Compiler) -> None:
        self._blueprint, self._scheduled, self._compiler = blueprint, scheduled, compiler
        self._numbers = {group: number for number, group in enumerate(scheduled, 1)}
        self._weights = {
            group: compiler.weights.of(blueprint.work[group], each.code) for group, each in scheduled.items()
        }

    def bind(self, arena: Buffer, chained: bool) -> list[Stretch]:
        # A chain is built for one set of shapes, so a plan whose shapes vary does without.
        chained = chained and arena.nbytes < 2**31 and not any(each.code.scalars for each in self._scheduled.values())
        runs = [list(run) for _, run in itertools.groupby(self._blueprint.groups, self._scheduled.__contains__)]
        units = {run[0]: self._units(run, chained) for run in runs if run[0] in self._scheduled}
        programs = iter(self._compiler.build([self._source(unit) for each in units.values() for unit in each]))
        stretches = [Stretch()]
        for run in runs:
            if run[0] in units:
                launches = [self._launch(next(programs), unit, arena) for unit in units[run[0]]]
                may_fault = len(launches) < len(run) or any(self._scheduled[group].code.checks_indices for group in run)
                stretches.append(Stretch(run, launches, [], may_fault))
            else:
                stretches[-1].on_host = run
        return stretches

    def _units(self, groups: list[Group], chained: bool) -> list[list[Group]]:
        """What each launch covers."""
        units: list[list[Group]] = []
        for short, members in itertools.groupby(groups, lambda group: chained and self._is_short(group)):
            run = list(members)
            if not short or len(run) < SHORTEST_CHAIN:
                units += [[group] for group in run]
                continue
            room = 0
            for group in run:
                needed = chain.argument_bytes(self._scheduled[group].code)
                if needed > room:
                    units.append([])
                    room = chain.MOST_ARGUMENT_BYTES
                units[-1].append(group)
                room -= needed
        return units

    def _is_short(self, group: Group) -> bool:
        scheduled, units = self._scheduled[group], self._compiler.target.compute_units
        flops = MOST_CHAINED_TENSOR_FLOPS if scheduled.schedule.name.startswith("tensor") else MOST_CHAINED_FLOPS
        moved = sum(self._blueprint.nbytes(each) for each in (*group.inputs, *group.outputs) if each.constant is None)
        small = self._blueprint.work[group].flops <= flops * units and moved <= MOST_CHAINED_BYTES * units
        return small and scheduled.schedule.is_light and chain.can_join(scheduled.code)

    def _source(self, unit: list[Group]) -> str:
        links = [chain.Link(self._scheduled[group].code, self._numbers[group]) for group in unit]
        return links[0].code.source if len(unit) == 1 else chain.chain_source(links, self._compiler.target)

    def _places(self, group: Group, arena: Buffer) -> list[Place]:
        blueprint = self._blueprint
        tensors = (*blueprint.work[group].inputs, *group.outputs)
        return [
            Place(held) if held else Place(arena, blueprint.memory.offsets[each] // blueprint.storage(each).itemsize)
            for each, held in itertools.zip_longest(tensors, self._weights[group])
        ]

    def _launch(self, program: Program, unit: list[Group], arena: Buffer) -> Launch:
        compiler = self._compiler
        if len(unit) == 1:
            (group,) = unit
            return bind(
                program, self._scheduled[group].code, self._places(group, arena), compiler.fault, self._numbers[group]
            )
        weights, numbers = [], []
        for group in unit:
            places = self._places(group, arena)
            weights += [place.memory for place in places if place.start is None]
            numbers += [
                self._scheduled[group].code.groups[0],
                *(place.start for place in places if place.start is not None),
            ]
        kernel = program.kernel(chain.NAME).bind(
            arena, compiler.arrivals, compiler.fault, *weights, *map(np.int32, numbers)
        )
        return Launch(kernel, (compiler.target.compute_units,), (chain.ITEMS,))
