"""Data movement as index arithmetic. A rule gives None when the lanes of a vector must be read one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from clinfer.kernels.computation import Step
from clinfer.kernels.index import LANE, ZERO, Index, Position, flatten, reshaped, variable
from clinfer.kernels.merging import merge_attention
from clinfer.kernels.sizes import Size, divides, is_fixed
from clinfer.kernels.values import COMPUTED_AS, Value, literal, vector_type

if TYPE_CHECKING:
    from clinfer.kernels.scope import Scope

MOST_UNEVEN_PARTS = 8


def with_axis(position: Position, axis: int, coordinate: Index) -> Position:
    return (*position[:axis], coordinate, *position[axis + 1 :])


def _reshape(scope: Scope, step: Step, position: Position) -> Value:
    (source,) = step.inputs
    return scope.read(source, reshaped(position, step.shape, scope.steps[source].shape))


def _transpose(scope: Scope, step: Step, position: Position) -> Value:
    order = step.attr("order")
    return scope.read(step.inputs[0], tuple(position[order.index(axis)] for axis in range(len(order))))


def _broadcast(scope: Scope, step: Step, position: Position) -> Value:
    return scope.read_broadcast(step.inputs[0], position)


def _slice(scope: Scope, step: Step, position: Position) -> Value:
    axes = zip(position, step.attr("steps"), step.attr("starts"), strict=True)
    return scope.read(step.inputs[0], tuple(at * stride + start for at, stride, start in axes))


def _pad(scope: Scope, step: Step, position: Position, pads: Sequence[tuple[Size, Size]] = ()) -> Value | None:
    source, filler = step.inputs
    mode, conditions, inner = step.attr("mode"), [], []
    for at, extent, (before, after) in zip(position, scope.steps[source].shape, pads or step.attr("pads"), strict=True):
        if before == after == 0:
            inner.append(at)
        elif mode == "constant" and (checked := scope.inside(at - before, extent)):
            conditions += checked[0]
            inner.append(checked[1])
        elif at.has_lane:
            return _straddling(scope, step, position) or _clear_of_edges(scope, step, position)
        else:
            inner.append(_folded(scope, mode, at - before, extent, (before, after)))
    return scope.either(conditions, scope.read(source, tuple(inner)), scope.read(filler, ()))


def _straddling(scope: Scope, step: Step, position: Position) -> Value | None:
    """Zeros or the like after the last axis: only the vector that lies across the edge is read lane by lane."""
    (source, filler), first = step.inputs, position[-1].first_lane()
    *others, (before, _) = step.attr("pads")
    extent = scope.steps[source].shape[-1]
    if step.attr("mode") != "constant" or first is None or before != 0 or any(map(any, others)):
        return None
    if not is_fixed(extent) or extent < scope.lanes:
        return None
    result = Value(scope.writer.fresh_name("v"), COMPUTED_AS[step.dtype], scope.lanes)
    whole, edge = scope.inner(), scope.inner()
    start = whole.coordinate(f"{first} <= {extent - scope.lanes} ? {first} : 0", extent - scope.lanes + 1)
    inside = whole.read(source, (*position[:-1], start + variable(LANE, scope.lanes)))
    mixed = edge.by_lane(lambda each, lane: _pad(each, step, tuple(at.with_lane(lane) for at in position)) or result)
    outside = scope.read(filler, ()).spread(scope.lanes)
    scope.lines.append(f"""
        {result.type} {result} = {outside};
        if ({first} <= {extent - scope.lanes}) {{
            {whole}
            {result} = {inside.spread(scope.lanes)};
        }} else if ({first} < {extent}) {{
            {edge}
            {result} = {mixed};
        }}""")
    return result


def _clear_of_edges(scope: Scope, step: Step, position: Position) -> Value | None:
    """Any padding of the last axis, on a CPU: only the vectors that touch it are read lane by lane."""
    *others, (before, _) = step.attr("pads")
    first, extent, lanes = position[-1].first_lane(), scope.steps[step.inputs[0]].shape[-1], scope.lanes
    if not scope.writer.target.cpu or first is None or any(at.has_lane for at in position[:-1]):
        return None
    if not is_fixed(extent) or extent < 2 * lanes:
        return None
    result = Value(scope.writer.fresh_name("v"), COMPUTED_AS[step.dtype], lanes)
    whole, edge, clear = scope.inner(), scope.inner(), f"(uint)({first - before}) <= {extent - lanes}"
    start = whole.coordinate(f"{clear} ? {first - before} : 0", extent - lanes + 1)
    inside = _pad(whole, step, (*position[:-1], start + variable(LANE, lanes)), [*others, (0, 0)])
    mixed = edge.by_lane(lambda each, lane: _pad(each, step, tuple(at.with_lane(lane) for at in position)) or result)
    assert inside
    scope.lines.append(f"""
        {result.type} {result};
        if ({clear}) {{
            {whole}
            {result} = {inside.spread(lanes)};
        }} else {{
            {edge}
            {result} = {mixed};
        }}""")
    return result


def _folded(scope: Scope, mode: str, at: Index, extent: Size, pads: tuple[Size, Size]) -> Index:
    """Where a position outside the tensor takes its value from."""
    if mode == "edge" or extent == 1:
        return scope.coordinate(f"{at} < 0 ? 0 : {at} < {extent} ? {at} : {extent - 1}", extent)
    last = {"wrap": extent, "symmetric": 2 * extent, "reflect": 2 * extent - 2}[mode]
    if mode == "reflect" and is_fixed(extent, *pads) and max(pads) < extent:
        return scope.coordinate(
            f"{at} < 0 ? -{at.operand()} : {at} < {extent} ? {at} : {last} - {at.operand()}", extent
        )
    period = f"({last} > 1 ? {last} : 1)"
    phase = scope.coordinate(f"({at.operand()} % {period} + {period}) % {period}", 2 * extent)
    return scope.coordinate(f"{phase} < {extent} ? {phase} : {last - (mode == 'symmetric')} - {phase}", extent)


def _concat(scope: Scope, step: Step, position: Position) -> Value | None:
    axis = step.attr("axis")
    at, extents = position[axis], [scope.steps[part].shape[axis] for part in step.inputs]
    if at.has_lane:
        first = at.first_lane()
        if first is None or not first.multiple_of(scope.lanes) or not all(divides(scope.lanes, n) for n in extents):
            return _uneven_concat(scope, step, position)
    lanes = scope.lanes if any(each.has_lane for each in position) else 1
    result = Value(scope.writer.fresh_name("v"), COMPUTED_AS[step.dtype], lanes)
    branches = []
    start: Size = 0
    for part, extent in zip(step.inputs, extents, strict=True):
        branch = scope.inner()
        value = branch.read(part, with_axis(position, axis, branch.checked(at - start, extent)[1]))
        start = start + extent
        branches.append(f"if ({at.with_lane(ZERO)} < {start}) {{\n{branch}\n{result} = {value.spread(lanes)};\n}}")
    scope.lines.append(f"{vector_type(result.scalar, lanes)} {result} = 0;\n{' else '.join(branches)}")
    return result


def _uneven_concat(scope: Scope, step: Step, position: Position) -> Value | None:
    """Parts that end inside a vector. That one is put together from the end of one part and the start of the next."""
    axis, lanes = step.attr("axis"), scope.lanes
    first, extents = position[axis].first_lane(), [scope.steps[part].shape[axis] for part in step.inputs]
    fixed = all(is_fixed(extent) and extent >= lanes for extent in extents)
    if first is None or not first.multiple_of(lanes) or not fixed or len(extents) > MOST_UNEVEN_PARTS:
        return None
    result = Value(scope.writer.fresh_name("v"), COMPUTED_AS[step.dtype], lanes)

    def vector_at(branch: Scope, part: int, offset: Index) -> Value:
        value = branch.read(step.inputs[part], with_axis(position, axis, offset + variable(LANE, lanes)))
        return branch.named(value.spread(lanes))

    branches, start = [], 0
    for part, extent in enumerate(extents):
        within, across, end = scope.inner(), scope.inner(), start + extent
        value = vector_at(within, part, within.coordinate(f"{first} - {start}", extent - lanes + 1))
        branches.append(f"if ({first} <= {end - lanes}) {{\n{within}\n{result} = {value};\n}}")
        if (tail := end % lanes) and part + 1 < len(extents):
            both = vector_at(across, part, Index(extent - lanes)), vector_at(across, part + 1, ZERO)
            picked = [f"{each}.s{lane:x}" for each in both for lane in range(lanes)][lanes - tail :][:lanes]
            branches.append(f"if ({first} < {end}) {{\n{across}\n{result} = ({result.type})({', '.join(picked)});\n}}")
        start = end
    scope.lines.append(f"{result.type} {result} = 0;\n{' else '.join(branches)}")
    return result


def data_index(scope: Scope, indices: int, position: Position, extent: Size) -> Index:
    """An index that comes from data. One out of range is reported, and reads the first element instead."""
    given = scope.read(indices, position)
    width = "long" if given.scalar.endswith("long") else "int"
    wrapped = wide = scope.named(given.converted(width))
    if not given.scalar.startswith("u"):  # A huge unsigned index must not pass for one that counts from the end.
        wrapped = scope.named(Value(f"{wide} < 0 ? {wide} + {extent} : {wide}", width))
    valid = scope.named(Value(f"(u{width}){wrapped} < (u{width}){extent}", "int"), "in")
    if scope.steps[indices].op not in ("weights", "literal"):
        scope.lines.append(f"if (!{valid}) {scope.writer.report_fault()}")
    return scope.coordinate(f"{valid} ? (int){wrapped} : 0", extent)


def _gather(scope: Scope, step: Step, position: Position) -> Value | None:
    (source, indices), axis = step.inputs, step.attr("axis")
    end = axis + len(scope.steps[indices].shape)
    if any(at.has_lane for at in position[axis:end]):
        return None
    chosen = data_index(scope, indices, position[axis:end], scope.steps[source].shape[axis])
    return scope.read(source, (*position[:axis], chosen, *position[end:]))


def _gather_elements(scope: Scope, step: Step, position: Position) -> Value | None:
    (source, indices), axis = step.inputs, step.attr("axis")
    if any(at.has_lane for at in position):
        return None
    chosen = data_index(scope, indices, position, scope.steps[source].shape[axis])
    return scope.read(source, with_axis(position, axis, chosen))


def _resample(scope: Scope, step: Step, position: Position) -> Value | None:
    (source, indices, weights), axis = step.inputs, step.attr("axis")
    if position[axis].has_lane:
        return None
    terms = []
    for tap in range(scope.steps[indices].shape[1]):
        entry = (position[axis], Index(tap))
        chosen = scope.coordinate(scope.read(indices, entry).text, scope.steps[source].shape[axis])
        sample = scope.read(source, with_axis(position, axis, chosen))
        terms.append(scope.apply("mul", sample, scope.read(weights, entry)))
    return terms[0]._replace(text=" + ".join(term.text for term in terms))


def _iota(scope: Scope, step: Step, position: Position) -> Value | None:
    (at,) = position
    if not at.has_lane:
        return Value(str(at), "int")
    lanes = ", ".join(str(at.with_lane(Index(lane))) for lane in range(scope.lanes))
    return Value(f"({vector_type('int', scope.lanes)})({lanes})", "int", scope.lanes)


def _dims(scope: Scope, step: Step, position: Position) -> Value | None:
    at, scalar = flatten(position, step.shape), COMPUTED_AS[step.dtype]
    *others, last = (literal(each, scalar) for each in step.attr("values"))
    choices = "".join(f"{at} == {place} ? {each} : " for place, each in enumerate(others))
    return None if at.has_lane else Value(f"{choices}{last}", scalar)


MOVEMENTS: dict[str, Callable[[Scope, Step, Position], Value | None]] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "concat": _concat,
    "gather": _gather,
    "gather_elements": _gather_elements,
    "resample": _resample,
    "merge_attention": merge_attention,
    "iota": _iota,
    "dims": _dims,
}
