"""Turns a list that a Loop only appends to, and that is then stacked, into a scan output. PyTorch writes such lists."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from clinfer.formats.onnx.nodes import Block, Node


def stack_in_loops(nodes: Sequence[Node], results: Sequence[str]) -> None:
    """Changes the loops in place. Each ConcatFromSequence is then given one tensor, whose rows were the list."""
    empty = {node.outputs[0] for node in nodes if node.operator == "SequenceEmpty"}
    if not empty:
        return
    reads = Counter([*results, *(name for node in nodes for name in node.reads)])
    stacks = {node.inputs[:1] for node in nodes if node.operator == "ConcatFromSequence" and node.get("new_axis")}
    for loop in (node for node in nodes if node.operator == "Loop" and isinstance(node.get("body"), Block)):
        for at, (first, last) in reversed(list(enumerate(zip(loop.inputs[2:], loop.outputs, strict=False)))):
            if first in empty and (last,) in stacks and reads[last] == 1:
                _make_scan_output(loop, at)


def _make_scan_output(loop: Node, state: int) -> None:
    body = loop.body("body")
    if len(body.inputs) != len(loop.inputs) or not len(loop.inputs) - 1 <= len(body.outputs) == len(loop.outputs) + 1:
        return
    old, new = body.inputs[2 + state].name, body.outputs[1 + state]
    reads = Counter([*(info.name for info in body.outputs), *(name for node in body.nodes for name in node.reads)])
    insert = next((node for node in body.nodes if node.outputs == (new.name,)), None)
    if insert is None or insert.operator != "SequenceInsert" or (reads[old], reads[new.name]) != (1, 1):
        return
    if len(insert.inputs) != 2 or insert.inputs[0] != old or insert.inputs[1] in ("", old):
        return
    body.nodes.remove(insert)
    body.inputs = (*body.inputs[: 2 + state], *body.inputs[3 + state :])
    row = replace(new, name=insert.inputs[1], shape=None)
    body.outputs = (*body.outputs[: 1 + state], *body.outputs[2 + state :], row)
    loop.inputs = (*loop.inputs[: 2 + state], *loop.inputs[3 + state :])
    loop.outputs = (*loop.outputs[:state], *loop.outputs[state + 1 :], loop.outputs[state])
