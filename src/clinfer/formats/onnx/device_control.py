"""Loop, Scan and If as control flow on the device, where their bodies and shapes allow it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from clinfer.formats.loops import NeedsHost, on_device
from clinfer.formats.model import NotComputedYet
from clinfer.formats.onnx.converters.base import StageBuilder
from clinfer.formats.onnx.nodes import Block, Node
from clinfer.graph import Tensor
from clinfer.graph.control import branch, loop
from clinfer.graph.limits import ENDLESS, MAX_ROUNDS, within
from clinfer.graph.operators.base import require
from clinfer.graph.operators.control import row_length

MOST_RESERVED = 2**23
"""Elements set aside for the scan outputs of a loop that may end early. A host that drives it needs no such room."""


class GraphScope(NamedTuple):
    """The graph that a node is traced into. `inline` traces a block there, from its inputs to its outputs."""

    builder: StageBuilder
    inline: Callable[[Block, Sequence[Tensor]], list[Tensor]]
    lookup: Callable[[str], Any]
    is_nested: bool
    """Whether it is a body, where the stage cannot end."""


class Traced(NamedTuple):
    """A node's outputs. If `rounds` is given, only so many rows of its scan outputs count."""

    states: list[Tensor]
    scan_outputs: Sequence[Tensor] = ()
    rounds: Tensor | None = None


def trace_if(scope: GraphScope, node: Node, condition: Tensor) -> Traced:
    then, otherwise = node.body("then_branch"), node.body("else_branch")
    with on_device(scope.builder):
        return Traced(
            branch(scope.builder, condition, lambda: scope.inline(then, ()), lambda: scope.inline(otherwise, ()))
        )


def _origin(body: Block, name: str, through: Sequence[str] = ("Identity",)) -> str:
    """The value that a body only passes on under this name."""
    for node in reversed(body.nodes):
        if node.outputs[:1] == (name,) and node.operator in through and node.get("to", 9) == 9:  # 9 is bool
            name = node.inputs[0]
    return name


def _always_continues(scope: GraphScope, body: Block) -> bool:
    origin = _origin(body, body.outputs[0].name, ("Identity", "Cast"))
    if origin in (body.inputs[0].name, *(info.name for info in body.inputs[2:])):
        return False
    if origin == body.inputs[1].name or any(origin in node.outputs for node in body.nodes):
        return origin == body.inputs[1].name
    value = scope.lookup(origin)
    return isinstance(value, Tensor) and value.constant is not None and bool(value.constant.array().all())


class _States:
    """A body's states. Those that it passes on unchanged are left out of the loop, so that constants stay constants."""

    def __init__(self, body: Block, first_input: int, first_output: int, initial: Sequence[Tensor]) -> None:
        require(len(body.outputs) >= first_output + len(initial), "its body yields too few values")
        pairs = zip(body.inputs[first_input:], body.outputs[first_output:], initial, strict=False)
        self._places = [at for at, (old, new, _) in enumerate(pairs) if _origin(body, new.name) != old.name]
        self._initial = initial

    def changing(self, states: Sequence[Tensor]) -> list[Tensor]:
        return [states[at] for at in self._places]

    def all(self, changing: Sequence[Tensor]) -> list[Tensor]:
        new = dict(zip(self._places, changing, strict=True))
        return [new.get(at, each) for at, each in enumerate(self._initial)]


def _number(scope: GraphScope, x: Tensor, is_needed: bool) -> Any:
    """None if this stage computes it. If it `is_needed`, the stage rather ends here, where it can."""
    try:
        return scope.builder.value(x).item() if x.dtype == np.bool_ else scope.builder.number(x)
    except NotComputedYet:
        if is_needed and not scope.is_nested:
            raise
        return None


def trace_loop(
    scope: GraphScope, node: Node, limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor
) -> Traced:
    b, body = scope.builder, node.body("body")
    require(limit or condition, "it has neither a count nor a condition, so it never ends")
    require(all(each.size == 1 for each in (limit, condition) if each), "its count and condition must be one value")
    require(len(body.inputs) == 2 + len(initial), "its body takes {} inputs", len(body.inputs))
    states = _States(body, 2, 1, initial)
    has_scans = len(body.outputs) > 1 + len(initial)
    goes_on = condition is None or _always_continues(scope, body)
    starts = condition is None or (_number(scope, condition, True) if goes_on else None)
    count = ENDLESS if limit is None else _number(scope, limit, goes_on or has_scans)
    yes = b.full(condition.shape if condition else (), True, bool)

    def step(counter: Tensor, changing: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        going, *results = scope.inline(body, [counter, yes, *states.all(changing)])
        return going, states.changing(results), results[len(initial) :]

    if goes_on and starts is not None and count is not None:
        require(limit or not starts, "the loop would never end: it has no count, and its condition never changes")
        count = max(count, 0) if starts else 0
        within(count, MAX_ROUNDS, "the rounds of a loop")
        with on_device(b):
            counters = [b.cast(b.arange(count), np.int64)]
            last, stacked = loop(b, count, states.changing(initial), counters, lambda old, at: step(at[0], old)[1:])
        return Traced(states.all(last), stacked)

    def allowed(going: Tensor, counter: Tensor) -> Tensor:
        going = b.cast(b.reshape(going, ()), bool)
        if count is not None or limit is None:
            return going
        return b.apply("and", going, b.apply("less", counter, b.reshape(limit, ())))

    reads_counter = body.inputs[0].name in {*body.last_reads, *(info.name for info in body.outputs)}
    counts = reads_counter or has_scans or count is None
    most, zero = ENDLESS if count is None else min(max(count, 0), ENDLESS), b.constant(0, np.int64)

    def conditional_step(old: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        counter = old[1] if counts else zero
        going, new, rows = step(counter, old[1 + counts :])
        if most * sum(row_length(each.size) for each in rows) > MOST_RESERVED:
            raise NeedsHost("its scan outputs may grow too long to set room aside")
        following = b.add(counter, 1)
        return [allowed(going if condition else yes, following), *[following] * counts, *new], rows

    with on_device(b):
        first = [allowed(condition or yes, zero), *[zero] * counts, *states.changing(initial)]
        last, stacked = loop(b, most, first, [], conditional_step, conditional=True)
    return Traced(states.all(last[1 + counts :]), stacked, last[1] if has_scans else None)


def trace_scan(scope: GraphScope, node: Node, *inputs: Tensor) -> Traced:
    if node.version < 9:
        raise NeedsHost("each row of its batch has a length of its own")
    b, body, count = scope.builder, node.body("body"), node["num_scan_inputs"]
    initial = inputs[:-count]
    states = _States(body, 0, 0, initial)

    def layouts(side: str, count: int) -> list[tuple[int, int]]:
        """Each one's axis, and its step along that."""
        axes, backwards = (node.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
        return [(axis, -1 if each else 1) for axis, each in zip(axes, backwards, strict=True)]

    def step(old: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = scope.inline(body, [*states.all(old), *items])
        return states.changing(results), results[len(initial) :]

    given = list(zip(inputs[-count:], layouts("input", count), strict=True))
    order = given[0][1][1]
    lines = [b.slice_axis(b.move_axis(x, axis, 0), 0, None, None, way * order) for x, (axis, way) in given]
    require(all(each.shape[0] == lines[0].shape[0] for each in lines), "its scanned inputs differ in length")
    within(lines[0].shape[0], MAX_ROUNDS, "the rounds of a loop")
    with on_device(b):
        last, stacked = loop(b, lines[0].shape[0], states.changing(initial), lines, step, backwards=order < 0)
    yielded = zip(stacked, layouts("output", len(stacked)), strict=True)
    outputs = [b.move_axis(b.slice_axis(x, 0, None, None, way * order), 0, axis) for x, (axis, way) in yielded]
    return Traced(states.all(last), outputs)


DEVICE_LOOPS: dict[str, Callable[..., Traced]] = {"Loop": trace_loop, "Scan": trace_scan}
