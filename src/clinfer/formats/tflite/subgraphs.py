"""Makes a subgraph of operators: composites are inlined, the order is checked, and what is not needed goes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clinfer.formats.tflite.structure import FileOperator, Slot, Subgraph
from clinfer.graph import Constant, Layer
from clinfer.graph.operators.base import require

COMPOSITE = "STABLEHLO_COMPOSITE"


def assembled(inputs: tuple[Slot, ...], outputs: tuple[Slot, ...], operators: Sequence[FileOperator]) -> Subgraph:
    expanded = (_inlined(each) if each.layer.operator == COMPOSITE else [each] for each in operators)
    subgraph = Subgraph(inputs, outputs, tuple(operator for group in expanded for operator in group))
    _check_order(subgraph)
    return replace(subgraph, operators=_needed(subgraph))


def _needed(subgraph: Subgraph) -> tuple[FileOperator, ...]:
    """Keras leaves variables behind, such as a dropout's seed, on which no output depends.

    A recurrent layer stays, since it also writes its state.
    """
    wanted, kept = set[Slot | None](subgraph.outputs), []
    for operator in reversed(subgraph.operators):
        if not wanted.isdisjoint(operator.outputs) or any(slot and slot.is_state for slot in operator.inputs):
            wanted.update(operator.inputs)
            kept.append(operator)
    return tuple(reversed(kept))


def _inlined(composite: FileOperator) -> list[FileOperator]:
    """A copy of the decomposition's operators, between the composite's own inputs and outputs."""
    (body,) = composite.subgraphs
    fits = len(body.inputs) == len(composite.inputs) and len(body.outputs) == len(composite.outputs)
    require(fits, "{} does not match its decomposition", composite.layer)
    copies = {slot: replace(slot) for operator in body.operators for slot in operator.outputs}
    outer: dict[Slot | None, Slot | None] = dict([*zip(body.inputs, composite.inputs, strict=True), *copies.items()])
    inner = [
        replace(
            operator,
            layer=Layer(f"{composite.layer.name}/{operator.layer.name}"[:1000], operator.layer.operator),
            inputs=tuple(outer.get(slot, slot) for slot in operator.inputs),
            outputs=tuple(copies[slot] for slot in operator.outputs),
        )
        for operator in body.operators
    ]
    return [*inner, replace(composite, inputs=tuple(outer.get(slot, slot) for slot in body.outputs), subgraphs=())]


def _check_order(subgraph: Subgraph) -> None:
    written = set(subgraph.inputs)
    require(len(written) == len(subgraph.inputs), "a tensor is listed twice as an input")

    def check_read(slot: Slot, reader: object) -> None:
        if slot in written or slot.constant is not None or slot.unsupported:
            return
        require(0 in slot.shape, "{} reads tensor {!r}, which nothing has written before", reader, slot.name)
        slot.constant = Constant.of(np.empty(slot.shape, slot.dtype))

    for operator in subgraph.operators:
        for slot in filter(None, operator.inputs):
            check_read(slot, operator.layer)
        for slot in operator.outputs:
            require(slot not in written and slot.constant is None, "{} overwrites {!r}", operator.layer, slot.name)
            written.add(slot)
    for slot in subgraph.outputs:
        check_read(slot, "an output")
