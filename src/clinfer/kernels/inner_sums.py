"""Reductions inside the operand of another. Each work-group makes them in local memory, for its own item of the batch.

Their shapes begin with the batch, and their last axis is not reduced.
"""

import numpy as np

from clinfer.graph.operators.reduction import identity
from clinfer.kernels.arithmetic import COMBINING
from clinfer.kernels.computation import Computation, Step
from clinfer.kernels.index import Index, reshaped, unflatten, variable, vector
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, product, typical, widest
from clinfer.kernels.values import Memory, Value, literal
from clinfer.kernels.writer import BARRIER

LARGEST_TEAM = 48
"""One work-item combines a team's totals."""


def inner_sums(computation: Computation) -> list[int]:
    return [number for number, step in enumerate(computation.steps) if step.op == "reduce" and not step.member]


def local_bytes(computation: Computation, items: int) -> int:
    counts = [_count(computation.steps[number]) for number in inner_sums(computation)]
    return sum(4 * (count + max(count, 4 * items)) + 256 for count in counts)


def _count(step: Step) -> int:
    return product(step.shape[1:])


def write_inner_sums(outer: Scope, image: Index, items: int) -> str:
    """Statements for all the `items` of a work-group. From then on the scope reads the results from local memory."""
    return "\n".join(_write(outer, number, image, items) for number in inner_sums(outer.writer.computation))


def _last_of_tail(steps: tuple[Step, ...], number: int) -> int:
    """The last of the steps that follow a sum element by element."""
    tail = [number]
    for later, step in enumerate(steps):
        tail += [later] * (step.size == steps[number].size and any(each in tail for each in step.inputs))
    return tail[-1]


def _write(outer: Scope, number: int, image: Index, items: int) -> str:
    kernel, step = outer.writer, outer.steps[number]
    axes, count, lanes = step.attr("axes"), _count(step), widest(step.shape[-1], 4)
    reduced = [outer.steps[step.inputs[0]].shape[axis] for axis in axes]
    length, vectors, combine = product(reduced), count // lanes, COMBINING[step.attr("combiner")]
    team = max(min(items // vectors, blocks(typical(length), 4), LARGEST_TEAM), 1)
    parts, results = (Memory(kernel.fresh_name("shared"), "float", "__local") for _ in range(2))
    kernel.share("float", parts.name, team * count)
    kernel.share("float", results.name, count)
    start = literal(identity(step.attr("combiner"), np.dtype(np.float32)), "float")

    # Terms past the end are loaded from a safe place, so that all the loads go out together.
    term, total, column = outer.inner(lanes), Value("total", "float", lanes), vector("column", vectors, lanes)
    turns = blocks(length, team)
    tests, at = term.checked(variable("pass", turns) * team + variable("part", team), length)
    along = dict(zip(axes, unflatten(at, reduced), strict=True))
    position = tuple(along.get(axis, each) for axis, each in enumerate((image, *unflatten(column, step.shape[1:]))))
    element = term.either(tests, term.read(step.inputs[0], position), start)
    deposit = outer.inner(lanes)
    deposit.store(parts, variable("part", team) * count + column, total)

    tail, last, whole = outer.inner(1), _last_of_tail(outer.steps, number), Value("total", "float")
    tail.define(number, whole)
    place = (image, *unflatten(variable("column", count), step.shape[1:]))
    result = tail.read(last, reshaped(place, step.shape, outer.steps[last].shape))
    outer.staged[last] = results
    return f"""
        for (int task = item; task < {team * vectors}; task += {items}) {{
            const int column = task % {vectors}, part = task / {vectors};
            {total.type} total = {start};
            #pragma unroll 16
            for (int pass = 0; pass < {turns}; pass++) {{
                {term}
                total = {term.apply(combine, total, element)};
            }}
            {deposit}
        }}
        {BARRIER}
        for (int column = item; column < {count}; column += {items}) {{
            float total = {start};
            #pragma unroll
            for (int part = 0; part < {team}; part++) {{
                const float theirs = {parts.name}[part * {count} + column];
                total = {tail.apply(combine, whole, Value("theirs", "float"))};
            }}
            {tail}
            {results.name}[column] = {result};
        }}
        {BARRIER}"""
