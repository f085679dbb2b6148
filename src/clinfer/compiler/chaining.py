"""Joins dispatches into chains, where a target has them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from clinfer.compiler.barriers import barriers, keep_apart
from clinfer.compiler.prefetching import prefetches
from clinfer.compiler.scheduling import Scheduled
from clinfer.executable import Branch, Chain, Command, Dispatch, Repeat, Scratch, Storage, each_command
from clinfer.executable.commands import Row
from clinfer.graph.dims import typical
from clinfer.kernels.chains import Link, PersistentKernel, WorkStealingChain

SHORTEST_CHAIN = 4
"""On a GPU, unless it is the whole body of a loop."""

Join = Callable[[list[Dispatch], bool], Sequence[Command]]
"""From dispatches in a row, and whether they are all of a loop's body, to what replaces them."""


def link_of(dispatch: Dispatch, scheduled: Mapping[Dispatch, Scheduled]) -> Link:
    return Link(scheduled[dispatch].code, dispatch.number, tuple(bool(each.mask) for each in dispatch.operands))


def chained_on_cpu(
    commands: Sequence[Command], scheduled: Mapping[Dispatch, Scheduled], chain: WorkStealingChain
) -> tuple[Command, ...]:
    """All the kernels become one program."""
    links = {each: link_of(each, scheduled) for each in each_command(commands) if isinstance(each, Dispatch)}
    if not links or not all(chain.takes(link.code) for link in links.values()):
        return tuple(commands)
    source, kinds = chain.program(list(links.values()))
    kind_of = dict(zip(links, kinds, strict=True))
    return _joined(
        commands, lambda run, _: [Chain(source, tuple(run), tuple(kind_of[each] for each in run), chain.threads)]
    )


def chained_on_gpu(
    commands: Sequence[Command],
    scheduled: Mapping[Dispatch, Scheduled],
    chain: PersistentKernel,
    buffers: list[Storage],
) -> tuple[Command, ...]:
    """Runs of short kernels become persistent kernels. Some of the `buffers` then live longer."""

    def is_short(dispatch: Dispatch) -> bool:
        operands = (each for each in dispatch.operands if isinstance(buffers[each.buffer], Scratch))
        moved = sum(typical(math.prod(each.shape)) * each.dtype.itemsize for each in operands)
        return chain.takes(scheduled[dispatch].schedule, scheduled[dispatch].code, typical(dispatch.work.flops), moved)

    def passed(dispatch: Dispatch) -> list[int]:
        return [each.buffer for each in dispatch.operands if not isinstance(buffers[each.buffer], Scratch)]

    def persistent(run: Sequence[Dispatch], is_body: bool) -> Chain:
        codes = [scheduled[each].code for each in run]
        arguments = tuple(dict.fromkeys(number for each in run for number in passed(each)))
        # A loop's weights stay in the cache from round to round.
        ahead = 0 if is_body else chain.target.prefetch_bytes
        ranges = prefetches(run, codes, buffers, arguments, ahead)
        links = [
            link_of(each, scheduled)._replace(passed=tuple(x.buffer in passed(each) for x in each.operands))
            for each in run
        ]
        source, kinds = chain.program(links, len(arguments), any(ranges))
        waiting = barriers(run, codes)
        keep_apart(run, waiting, buffers)
        return Chain(
            source, tuple(run), (), chain.groups, chain.ITEMS, tuple(map(Row, kinds, waiting, ranges)), arguments
        )

    def join(dispatches: list[Dispatch], is_body: bool) -> list[Command]:
        joined: list[Command] = []
        for short, members in itertools.groupby(dispatches, is_short):
            run = list(members)
            if not short or len(run) < (1 if is_body and len(run) == len(dispatches) else SHORTEST_CHAIN):
                joined += run
                continue
            while run:
                inlined = ([each.kernel] * chain.inlines(scheduled[each].code) for each in run)
                count = min(_room_for(map(passed, run), chain.most_arguments), _room_for(inlined, chain.MOST_INLINED))
                joined.append(persistent(run[:count], is_body))
                run = run[count:]
        return joined

    return _joined(commands, join)


def _room_for(needs: Iterable[Sequence[Hashable]], most: int) -> int:
    """How many of the first links one chain can hold, if it has room for so many of the things that they need."""
    taken: set[Hashable] = set()
    for count, needed in enumerate(needs):
        taken.update(needed)
        if count and len(taken) > most:
            return count
    return count + 1


def _joined(commands: Sequence[Command], join: Join, is_body: bool = False) -> tuple[Command, ...]:
    results: list[Command] = []
    for are_dispatches, members in itertools.groupby(commands, lambda each: isinstance(each, Dispatch)):
        run = list(members)
        if are_dispatches:
            results += join([each for each in run if isinstance(each, Dispatch)], is_body and len(run) == len(commands))
            continue
        for each in run:
            if isinstance(each, Repeat):
                each = dataclasses.replace(each, body=_joined(each.body, join, each.condition is None))
            elif isinstance(each, Branch):
                each = Branch(each.condition, _joined(each.then, join), _joined(each.otherwise, join))
            results.append(each)
    return tuple(results)
