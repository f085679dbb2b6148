"""Runs a model, and measures what each kernel stored against NumPy.

Making every layer an output would undo fusion and half storage, and with them the faults that are looked for. So the
kernels stay as they are: each tensor only gets memory of its own, which is read after the run.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.backends.fusion import Group
from clinfer.diagnosis.differences import Difference, difference, flattened
from clinfer.formats.model import Part, Values
from clinfer.graph import Array, Graph, Layer, Shape, Tensor, evaluate
from clinfer.graph.operators import compute
from clinfer.graph.tensor import ancestry
from clinfer.passes.precision import LARGEST_HALF
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.engine import Engine
from clinfer.runtime.feeds import checked_feeds
from clinfer.runtime.plan import DevicePlan
from clinfer.runtime.recording import Recorder
from clinfer.session import Session, internals

HALF_ROUNDING, SINGLE_ROUNDING = 2.0**-11, 2.0**-24


@dataclass(frozen=True)
class Stored:
    """A tensor that a kernel wrote."""

    layers: tuple[Layer, ...]
    """Those of the kernel that it depends on, in the model's order."""
    shape: Shape
    dtype: str
    schedule: str
    difference: Difference
    growth: float
    """How many times the error exceeds that of the kernel's inputs, or that of one rounding."""


class Watch:
    """One run of a session that does not reuse tensors. Errors count from the start of each stage of the model."""

    def __init__(self, session: Session, feeds: Mapping[str, Any]) -> None:
        model, self._compiler = internals(session)
        self._engine = Engine(model, self._compiler)
        self._order = {layer: place for place, layer in enumerate(model.layers)}
        self._stored: dict[object, Stored] = {}
        self._stages: dict[Graph, Values] = {}
        self._makers: dict[str, tuple[Layer, ...]] = {}
        """For each named value, the layers that yield it."""
        values = checked_feeds(model, feeds)
        self._run(model.start, values)
        self.outputs = dict(flattened({info.name: values[info.name] for info in model.outputs}))

    @property
    def stored(self) -> list[Stored]:
        """In the order of running. A loop's kernels come once, with their worst turn."""
        return list(self._stored.values())

    def first_maker(self, outputs: Iterable[str]) -> tuple[Layer, ...]:
        """The layers that yield the earliest of these outputs. The items of a sequence go by its name."""
        names = (name if name in self._makers else name.rpartition("/")[0] for name in outputs)
        makers = [self._makers[name] for name in names if name in self._makers]
        return min(makers, key=lambda layers: self._order.get(layers[0], 0), default=())

    def _run(self, part: Part | None, values: Values) -> None:
        while part is not None:
            stage, plan = self._engine.planned(part, values)
            results = plan.run(values, Recorder())
            if isinstance(plan, DevicePlan) and self._compiler:
                self._stages[stage.graph] = {name: values[name] for name in stage.graph.inputs}
                self._measure(plan, self._compiler, values)
            values.update(results)
            self._makers |= {name: tensor.layers for name, tensor in stage.graph.outputs.items() if tensor.layers}
            if stage.host_step is not None:
                before = set(values)
                stage.host_step(values, self._run)
                if stage.host_layer:
                    self._makers |= dict.fromkeys(values.keys() - before, (stage.host_layer,))
            part = stage.rest

    def _measure(self, plan: DevicePlan, compiler: Compiler, values: Values) -> None:
        blueprint = plan.blueprint
        halved = blueprint.halved
        rounding = HALF_ROUNDING if halved else SINGLE_ROUNDING
        written = {tensor for group in blueprint.work for tensor in group.outputs}
        differences = {
            tensor: _explained(_read(compiler, blueprint, tensor), wanted, tensor in halved)
            for tensor, wanted in _on_host(blueprint.graph, values)
            if tensor in written
        }
        for group, scheduled in plan.scheduled.items():
            inherited = max([rounding, *(differences[each].error for each in group.inputs if each in differences)])
            for tensor in group.outputs:
                layers = tuple(sorted(_layers_behind(tensor, group), key=lambda layer: self._order.get(layer, 0)))
                found, dtype = differences[tensor], blueprint.storage(tensor).name
                growth = np.inf if found.note.startswith("overflow") else found.error / inherited
                row = Stored(
                    layers, tensor.shape, dtype, str(scheduled.schedule), found, 0 if np.isnan(growth) else growth
                )
                if tensor not in self._stored or found.error > self._stored[tensor].difference.error:
                    self._stored[tensor] = row

    def miswritten(self, tolerance: float) -> tuple[Layer, ...]:
        """The first layers whose meaning the passes changed, if there are any. Both sides are worked out in NumPy."""
        for graph, values in self._stages.items():
            if self._compiler and self._is_miswritten(graph, values, tolerance):
                suspects = [node for node in graph.nodes if node.inputs]
                culprit = None
                while suspects:
                    node = suspects[len(suspects) // 2]
                    behind = set(ancestry([node]))
                    if self._is_miswritten(Graph(graph.inputs, {"y": node}), values, tolerance):
                        culprit, suspects = node, [each for each in suspects if each in behind and each is not node]
                    else:
                        suspects = [each for each in suspects if each not in behind]
                return culprit.layers if culprit else ()
        return ()

    def _is_miswritten(self, graph: Graph, values: Values, tolerance: float) -> bool:
        assert self._compiler
        got, wanted = evaluate(self._compiler.draw_up(graph).graph, values), evaluate(graph, values)
        return any(difference(got[name], wanted[name]).error > tolerance for name in wanted)


def _layers_behind(tensor: Tensor, group: Group) -> set[Layer]:
    seen, waiting = {tensor}, [tensor]
    while waiting:
        inside = {each for each in waiting.pop().inputs if each in group.members or each in group.loose}
        waiting += inside - seen
        seen |= inside
    return {layer for node in seen for layer in node.layers}


def _on_host(graph: Graph, feeds: Values) -> Iterable[tuple[Tensor, Array]]:
    """Every node's value in turn, without holding them all."""
    values = {tensor: feeds[name] for name, tensor in graph.inputs.items()}
    last_reader = {source: node for node in graph.nodes for source in node.inputs}
    for node in graph.nodes:
        if node.inputs:
            operands = (each.constant.array() if each.constant else values[each] for each in node.inputs)
            values[node] = compute(node.op, node.attrs, node.dtype, *operands)
            yield node, values[node]
            for source in node.inputs:
                if last_reader[source] is node:
                    values.pop(source, None)


def _read(compiler: Compiler, blueprint: Blueprint, tensor: Tensor) -> Array:
    array = np.empty(tensor.shape, blueprint.storage(tensor))
    number, offset = blueprint.memory.locate(tensor)
    compiler.context.queue.read(compiler.arena(blueprint.memory.buffers)[number], array, offset=offset)
    return array


def _explained(got: Array, wanted: Array, halved: bool) -> Difference:
    found = difference(got, wanted)
    if halved and found.error > 2 * HALF_ROUNDING:
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if largest > LARGEST_HALF:
            return Difference(found.error, found.largest, f"overflows fp16, reaching {largest:.3g}")
        if 0 < largest < np.finfo(np.float16).smallest_normal:
            return Difference(found.error, found.largest, f"underflows fp16, reaching only {largest:.3g}")
    return found
