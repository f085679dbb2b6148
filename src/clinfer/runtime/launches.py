"""Builds a blueprint's programs and binds their arguments, joining short kernels into chains where that pays."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from clinfer.backends.fusion import Group
from clinfer.kernels.chains import Chain, Link, Resident
from clinfer.opencl import Buffer, Launch, Program
from clinfer.runtime.binding import Place, bind
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.scheduling import Scheduled

SHORTEST_CHAIN = 4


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

    def bind(self, arena: Buffer, chain: Chain | None) -> list[Stretch]:
        # A chain is built for one set of shapes, so a plan whose shapes vary does without.
        if any(each.code.scalars for each in self._scheduled.values()):
            chain = None
        runs = [list(run) for _, run in itertools.groupby(self._blueprint.groups, self._scheduled.__contains__)]
        units = {run[0]: self._units(run, chain) for run in runs if run[0] in self._scheduled}
        programs = iter(
            self._compiler.build([self._source(unit, arena, chain) for each in units.values() for unit in each])
        )
        stretches = [Stretch()]
        for run in runs:
            if run[0] in units:
                launches = [self._launch(next(programs), unit, arena, chain) for unit in units[run[0]]]
                may_stall = isinstance(chain, Resident) and len(launches) < len(run)
                may_fault = may_stall or any(self._scheduled[group].code.checks_indices for group in run)
                stretches.append(Stretch(run, launches, [], may_fault))
            else:
                stretches[-1].on_host = run
        return stretches

    def _units(self, groups: list[Group], chain: Chain | None) -> list[list[Group]]:
        """What each launch covers."""
        if chain is None:
            return [[group] for group in groups]
        units: list[list[Group]] = []
        for short, members in itertools.groupby(groups, functools.partial(self._suits, chain)):
            run = list(members)
            if not short or len(run) < SHORTEST_CHAIN:
                units += [[group] for group in run]
                continue
            room = 0
            for group in run:
                needed = sum(each is not None for each in self._weights[group])
                if needed >= room:
                    units.append([])
                    room = chain.MOST_WEIGHTS
                units[-1].append(group)
                room -= needed
        return units

    def _suits(self, chain: Chain, group: Group) -> bool:
        scheduled, blueprint = self._scheduled[group], self._blueprint
        moved = sum(blueprint.nbytes(each) for each in (*group.inputs, *group.outputs) if each.constant is None)
        return chain.takes(scheduled.schedule, scheduled.code, blueprint.work[group].flops, moved)

    def _source(self, unit: list[Group], arena: Buffer, chain: Chain | None) -> str:
        if chain is None or len(unit) == 1:
            return self._scheduled[unit[0]].code.source
        starts = ([place.start for place in self._places(group, arena) if place.start is not None] for group in unit)
        pairs = zip(unit, starts, strict=True)
        return chain.source([Link(self._scheduled[group].code, self._numbers[group], each) for group, each in pairs])

    def _places(self, group: Group, arena: Buffer) -> list[Place]:
        blueprint = self._blueprint
        tensors = (*blueprint.work[group].inputs, *group.outputs)
        return [
            Place(held) if held else Place(arena, blueprint.memory.offsets[each] // blueprint.storage(each).itemsize)
            for each, held in itertools.zip_longest(tensors, self._weights[group])
        ]

    def _launch(self, program: Program, unit: list[Group], arena: Buffer, chain: Chain | None) -> Launch:
        compiler = self._compiler
        if chain is None or len(unit) == 1:
            code, places = self._scheduled[unit[0]].code, self._places(unit[0], arena)
            return bind(compiler.context.device, program, code, places, compiler.fault, self._numbers[unit[0]])
        weights = [each for group in unit for each in self._weights[group] if each is not None]
        kernel = program.kernel(chain.NAME).bind(arena, compiler.counters, compiler.fault, *weights)
        return Launch(kernel, (chain.groups,), (chain.ITEMS,))
