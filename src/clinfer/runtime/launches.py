"""Builds a blueprint's programs and binds their arguments, joining short kernels into chains where that pays."""

import functools
import itertools
from typing import NamedTuple

from clinfer.backends.fusion import Group
from clinfer.kernels.chains import Link, Resident
from clinfer.opencl import Buffer, Launch, Program
from clinfer.runtime.binding import Place, bind
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.prepared import Prepared

SHORTEST_CHAIN = 4
CHAIN_ARGUMENTS = 3
"""Besides the weights: the arena, the counter and the fault."""


class Stretch(NamedTuple):
    """Launches, then the groups that the host computes before the next launch."""

    groups: list[Group]
    launches: list[Launch]
    on_host: list[Group]
    may_fault: bool


class Binder:
    def __init__(self, prepared: Prepared, compiler: Compiler) -> None:
        self._prepared, self._compiler = prepared, compiler
        self._blueprint, self._scheduled = prepared.blueprint, prepared.scheduled
        self._numbers, self._weights = prepared.numbers, prepared.weights

    def bind(self, arena: list[Buffer], chain: Resident | None) -> list[Stretch]:
        # This chain is built for one set of shapes and one buffer of activations, so other plans do without.
        if len(arena) > 1 or any(each.code.scalars for each in self._scheduled.values()):
            chain = None
        parts = [(groups, self._units(groups, chain), on_host) for groups, on_host in self._prepared.stretches()]
        sources = [self._source(unit, arena, chain) for _, units, _ in parts for unit in units]
        programs, stretches = iter(self._compiler.build(sources)), []
        for groups, units, on_host in parts:
            launches = [self._launch(next(programs), unit, arena, chain) for unit in units]
            may_stall = len(launches) < len(groups)
            may_fault = may_stall or any(self._scheduled[group].code.checks_indices for group in groups)
            stretches.append(Stretch(groups, launches, on_host, may_fault))
        return stretches

    def _units(self, groups: list[Group], chain: Resident | None) -> list[list[Group]]:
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
                    room = min(chain.MOST_WEIGHTS, self._compiler.target.max_parameter_size // 8 - CHAIN_ARGUMENTS)
                units[-1].append(group)
                room -= needed
        return units

    def _suits(self, chain: Resident, group: Group) -> bool:
        scheduled, blueprint = self._scheduled[group], self._blueprint
        moved = sum(blueprint.nbytes(each) for each in (*group.inputs, *group.outputs) if each.constant is None)
        return chain.takes(scheduled.schedule, scheduled.code, blueprint.work[group].flops, moved)

    def _source(self, unit: list[Group], arena: list[Buffer], chain: Resident | None) -> str:
        if chain is None or len(unit) == 1:
            return self._scheduled[unit[0]].code.source
        starts = ([place.start for place in self._places(group, arena) if place.start is not None] for group in unit)
        pairs = zip(unit, starts, strict=True)
        return chain.source([Link(self._scheduled[group].code, self._numbers[group], each) for group, each in pairs])

    def _places(self, group: Group, arena: list[Buffer]) -> list[Place]:
        blueprint, places = self._blueprint, []
        tensors = (*blueprint.work[group].inputs, *group.outputs)
        for tensor, held in itertools.zip_longest(tensors, self._weights[group]):
            if held:
                places.append(Place(held))
            else:
                number, offset = blueprint.memory.locate(tensor)
                places.append(Place(arena[number], offset // blueprint.storage(tensor).itemsize))
        return places

    def _launch(self, program: Program, unit: list[Group], arena: list[Buffer], chain: Resident | None) -> Launch:
        compiler = self._compiler
        if chain is None or len(unit) == 1:
            code, places = self._scheduled[unit[0]].code, self._places(unit[0], arena)
            return bind(compiler.context.device, program, code, places, compiler.fault, self._numbers[unit[0]])
        weights = [each for group in unit for each in self._weights[group] if each is not None]
        kernel = program.kernel(chain.NAME).bind(arena[0], compiler.counter, compiler.fault, *weights)
        return Launch(kernel, (chain.groups,), (chain.ITEMS,))
