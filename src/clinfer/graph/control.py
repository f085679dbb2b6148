"""Loops and branches. Their bodies are traced by the builder of the graph around them, and then cut out of it."""

from collections.abc import Callable, Collection, Sequence

from clinfer.graph.builder import INDEXED, Builder
from clinfer.graph.dims import same
from clinfer.graph.limits import MAX_ROUNDS, within
from clinfer.graph.operators.base import require
from clinfer.graph.operators.control import row_length
from clinfer.graph.tensor import Graph, Tensor, ancestry

Body = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From the states and one step of each scanned tensor, to the next states and one step of each stacked result."""


def loop(
    b: Builder,
    count: int,
    states: Sequence[Tensor],
    scanned: Sequence[Tensor],
    body: Body,
    backwards: bool = False,
    conditional: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states and the stacked results. Steps lie along the first axis, and states keep their shapes.

    The body may read any tensor. What in it depends on neither states nor steps is computed once, before the loop.
    If `conditional`, the first state is one bool that ends the loop when false; later steps of results are undefined.
    """
    require(all(each.shape[:1] == (count,) for each in scanned), "its scanned inputs are not all {} long", count)
    if same(count, 1) and not conditional:
        with b.scope():
            once = body(list(states), [b.reshape(each, each.shape[1:]) for each in scanned])
        return list(once[0]), [b.reshape(each, (1, *each.shape)) for each in once[1]]
    carried = [b.input(each.shape, each.dtype) if each.size else each for each in states]
    steps = [b.input(each.shape[1:], each.dtype) for each in scanned]
    with b.scope() as made:
        following, results = body(list(carried), [x if x.size else b.full(x.shape, 0, x.dtype) for x in steps])
    require(len(following) == len(states), "its body yields {} states, not {}", len(following), len(states))
    pairs = zip(states, following, strict=True)
    require(all(old.size or old.shape == new.shape for old, new in pairs), "a state of its loop changes shape")
    # Only an empty result keeps these zeros.
    last, stacked = list(states), [b.full((0 if x.size else count, *x.shape), 0, x.dtype) for x in results]
    kept = [at for at, each in enumerate(states) if each.size]
    filled = [at for at, each in enumerate(results) if each.size]
    if count == 0 or not (kept or filled):
        return last, stacked

    outputs = [*(following[at] for at in kept), *(results[at] for at in filled)]
    nodes = dict.fromkeys(ancestry(outputs, made))
    used = [at for at, each in enumerate(steps) if each in nodes]
    variables = [*(carried[at] for at in kept), *(steps[at] for at in used)]
    inside = set(variables)
    for node in nodes:
        may_fail = conditional and node in made and node.op in (*INDEXED, "loop", "branch")  # and may never run
        if may_fail or not inside.isdisjoint(node.inputs):
            inside.add(node)
    captured = _captured([outputs], inside)
    operands = [*(states[at] for at in kept), *(_as_rows(b, scanned[at]) for at in used), *captured]
    graph = _cut_out([*variables, *captured], outputs, inside)
    attrs = {"states": len(kept), "scanned": len(used), "backwards": backwards, "conditional": conditional}
    control = b.node("loop", operands or [b.constant(0)], body=graph, count=count, **attrs)
    for index, at in enumerate(kept):
        last[at] = b.node("result", [control], index=index)
    for index, at in enumerate(filled, len(kept)):
        rows = b.slice_axis(b.node("result", [control], index=index), 1, 0, results[at].size)
        stacked[at] = b.reshape(rows, (count, *results[at].shape))
    return last, stacked


def recurrence_over(
    b: Builder, states: Sequence[Tensor], scanned: Sequence[Tensor], body: Body, backwards: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The `loop` of a recurrent layer, over [steps, batch, …]. A state of one row serves the whole batch."""
    steps, batch = scanned[0].shape[:2]
    within(steps, MAX_ROUNDS, "its steps")
    if batch == 1:  # A guard, for which a step's product is compiled for one row.
        batch = 1
    return loop(b, steps, [b.broadcast(each, (batch, each.shape[-1])) for each in states], scanned, body, backwards)


def branch(
    b: Builder, condition: Tensor, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """What one of two bodies yields. Both must yield the same shapes and types."""
    with b.scope() as inside:
        first, second = then(), otherwise()
    kinds = [[(each.shape, each.dtype) for each in side] for side in (first, second)]
    require(kinds[0] == kinds[1], "its branches yield {} and {}", first, second)
    results = list(first)
    differing = [at for at, each in enumerate(first) if each.size and each is not second[at]]
    if differing:
        sides = [[side[at] for at in differing] for side in (first, second)]
        captured = _captured(sides, inside)
        bodies = tuple(_cut_out(captured, side, inside) for side in sides)
        control = b.node("branch", [b.cast(b.reshape(condition, ()), bool), *captured], bodies=bodies)
        for index, at in enumerate(differing):
            results[at] = b.node("result", [control], index=index)
    return results


def _as_rows(b: Builder, x: Tensor) -> Tensor:
    rows = b.reshape(x, (x.shape[0], x.size // x.shape[0]))
    missing = row_length(rows.shape[1]) - rows.shape[1]
    return rows if same(missing, 0) else b.pad(rows, [(0, 0), (0, missing)])


def _captured(sides: Sequence[Sequence[Tensor]], inside: Collection[Tensor]) -> list[Tensor]:
    """The computed tensors from outside that bodies with these outputs read."""
    outputs = [each for side in sides for each in side]
    read = (source for node in ancestry(outputs, inside) if node in inside for source in node.inputs)
    return [each for each in dict.fromkeys([*read, *outputs]) if each not in inside and each.constant is None]


def _cut_out(arguments: Sequence[Tensor], outputs: Sequence[Tensor], inside: Collection[Tensor]) -> Graph:
    """A graph of its own for the nodes inside, whose inputs stand for the arguments."""
    new = {each: Tensor("input", (), {}, each.shape, each.dtype) for each in arguments}
    for node in ancestry(outputs, inside):
        if node.inputs and node not in new:
            inputs = tuple(new.get(each, each) for each in node.inputs)
            new[node] = Tensor(node.op, inputs, node.attrs, node.shape, node.dtype, node.layers)
    return Graph(
        {str(at): new[each] for at, each in enumerate(arguments)},
        {str(at): new.get(each, each) for at, each in enumerate(outputs)},
    )
