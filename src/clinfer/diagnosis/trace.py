"""Runs a model, and measures what each kernel stored against NumPy.

Making every layer an output would undo fusion and half storage, and with them the faults that are looked for. So the
kernels stay as they are: each tensor only gets memory of its own, which is read after the run.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.compiler.compiler import Compilation
from clinfer.compiler.fusion import Group
from clinfer.compiler.partition import lowered
from clinfer.compiler.passes.precision import LARGEST_HALF
from clinfer.compiler.routes import Route
from clinfer.diagnosis.differences import Difference, difference, flattened
from clinfer.formats.model import Values
from clinfer.graph import Array, Graph, Layer, Shape, Tensor, evaluate
from clinfer.graph.dims import value_of
from clinfer.graph.reference import each_value
from clinfer.graph.tensor import ancestry
from clinfer.runtime.executor import Executor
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


class RunTrace(Recorder):
    """One run of a session that does not reuse tensors. Errors count from the start of each stage of the model."""

    reads_arena = True

    def __init__(self, session: Session, feeds: Mapping[str, Any]) -> None:
        model, self._engine, entry = internals(session)
        self._engine.do_without_cache()
        self._order = {layer: place for place, layer in enumerate(model.layers)}
        self._stored: dict[object, Stored] = {}
        self._stages: dict[Compilation, tuple[Values, dict[str, int]]] = {}
        self._makers: dict[str, tuple[Layer, ...]] = {}
        """For each named value, the layers that yield it."""
        values = session._fed(feeds)
        self._engine.run(entry, values, self)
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

    def ran(self, executor: Executor, given: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        compilation = self._engine.compilations[executor]
        stage = compilation.stage
        if compilation.partition:
            self._stages[compilation] = {name: given[name] for name in stage.graph.inputs}, executor.dims
            self._measure(executor, compilation, given)
        self._makers |= {name: tensor.layers for name, tensor in stage.graph.outputs.items() if tensor.layers}
        if stage.host_layer:
            self._makers |= dict.fromkeys(stage.host_results, (stage.host_layer,))

    def _measure(self, executor: Executor, compilation: Compilation, values: Mapping[str, Any]) -> None:
        partition = compilation.partition
        assert partition
        halved = partition.halved
        rounding = HALF_ROUNDING if halved else SINGLE_ROUNDING
        groups = [group for group in partition.groups if not group.refusal]
        # A loop overwrites the first values of its states, and pads the rows of its results.
        hidden = {x for each in groups for x in each.anchor.inputs[: each.anchor.attrs.get("states", 0)]}
        places: dict[Tensor, set[Route]] = {}
        for group in groups:
            whole = (Route(each.target, (), each.target) for each in group.routes)
            for route in (*group.stores, *group.homes.values(), *whole):
                places.setdefault(route.source, set()).add(route)

        def found_at(route: Route, wanted: Array) -> Difference:
            got = executor.read(compilation.places[route.target])
            pair = _moved(route, got, wanted, executor) if route.moves else _filled(route.source, got, wanted, executor)
            return _explained(*pair, route.target in halved)

        differences = {
            tensor: max((found_at(each, wanted) for each in places[tensor]), key=lambda found: found.error)
            for tensor, wanted in each_value(partition.graph, values, executor.dims)
            if tensor in places and tensor not in hidden
        }
        for group in groups:
            inherited = max([rounding, *(differences[each].error for each in group.inputs if each in differences)])
            schedule = str(compilation.scheduled[group].schedule) if group.is_kernel else group.anchor.op
            for tensor, _, target in (each for each in group.stores if each.source in differences):
                layers = tuple(sorted(_layers_behind(tensor, group), key=lambda layer: self._order.get(layer, 0)))
                found, dtype = differences[tensor], partition.storage(target).name
                growth = np.inf if found.note.startswith("overflow") else found.error / inherited
                shape = value_of(tensor.shape, executor.dims)
                row = Stored(layers, shape, dtype, schedule, found, 0 if np.isnan(growth) else growth)
                if tensor not in self._stored or found.error > self._stored[tensor].difference.error:
                    self._stored[tensor] = row

    def miswritten(self, tolerance: float) -> tuple[Layer, ...]:
        """The first layers whose meaning the passes changed, if there are any. Both sides are worked out in NumPy."""
        for compilation in self._stages:
            graph = compilation.stage.graph
            if self._is_miswritten(graph, compilation, tolerance):
                suspects = [node for node in graph.nodes if node.inputs and node.op not in ("loop", "branch")]
                culprit = None
                while suspects:
                    node = suspects[len(suspects) // 2]
                    behind = set(ancestry([node]))
                    if self._is_miswritten(Graph(graph.inputs, {"y": node}), compilation, tolerance):
                        culprit, suspects = node, [each for each in suspects if each in behind and each is not node]
                    else:
                        suspects = [each for each in suspects if each not in behind]
                return culprit.layers if culprit else ()
        return ()

    def _is_miswritten(self, graph: Graph, compilation: Compilation, tolerance: float) -> bool:
        (values, dims), target = self._stages[compilation], self._engine.compiler.target
        assert target
        with compilation.guards.scratch().active():
            changed = lowered(graph, self._engine.options, target)
        got, wanted = evaluate(changed, values, dims), evaluate(graph, values, dims)
        return any(difference(got[name], wanted[name]).error > tolerance for name in wanted)


def _layers_behind(tensor: Tensor, group: Group) -> set[Layer]:
    seen, waiting = {tensor}, [tensor]
    while waiting:
        inside = {each for each in waiting.pop().inputs if each in group.members or each in group.inlined}
        waiting += inside - seen
        seen |= inside
    return {layer for node in seen for layer in node.layers}


def _filled(tensor: Tensor, got: Array, wanted: Array, executor: Executor) -> tuple[Array, Array]:
    """Without the padding at the end of each row that a loop wrote."""
    loop = tensor.inputs[0] if tensor.op == "result" else tensor
    if loop.op != "loop" or tensor.attrs["index"] < loop.attrs["states"]:
        return got, wanted
    size = value_of(list(loop.attrs["body"].outputs.values())[tensor.attrs["index"]].size, executor.dims)
    return got[:, :size], wanted[:, :size]


def _moved(route: Route, got: Array, wanted: Array, executor: Executor) -> tuple[Array, Array]:
    """The elements of the route's target that come from its source, and what they should be."""
    origins: Array = np.arange(wanted.size).reshape(wanted.shape)
    for move in route.moves:
        shape, numbers = value_of((move.shape, move.numbers), executor.dims)
        if move.op == "insert":
            after = np.subtract(shape, origins.shape) - numbers
            origins = np.pad(origins, list(zip(numbers, after, strict=True)), constant_values=-1)
        elif move.op == "slice":
            origins = origins[tuple(slice(start, start + extent) for start, extent in zip(numbers, shape, strict=True))]
        elif move.op == "transpose":
            origins = origins.transpose(numbers)
        else:
            origins = origins.reshape(shape) if move.op == "reshape" else np.broadcast_to(origins, shape)
    return got[origins >= 0], wanted.ravel()[origins[origins >= 0]]


def _explained(got: Array, wanted: Array, halved: bool) -> Difference:
    found = difference(got, wanted)
    if halved and found.error > 2 * HALF_ROUNDING:
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if largest > LARGEST_HALF:
            return Difference(found.error, found.largest, f"overflows fp16, reaching {largest:.3g}")
        if 0 < largest < np.finfo(np.float16).smallest_normal:
            return Difference(found.error, found.largest, f"underflows fp16, reaching only {largest:.3g}")
    return found
