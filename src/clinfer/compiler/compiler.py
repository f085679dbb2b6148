"""Compiles the stages of one model for one target."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from clinfer.compiler.assembly import Assembly
from clinfer.compiler.chaining import chained_on_cpu, chained_on_gpu
from clinfer.compiler.describe import Fused
from clinfer.compiler.entry_points import EntryPoint, entry_point
from clinfer.compiler.fusion import Group
from clinfer.compiler.options import Feedback, Options
from clinfer.compiler.partition import Partition, partition
from clinfer.compiler.passes.caches import CacheUse, use_caches
from clinfer.compiler.passes.split_batch import split_batch
from clinfer.compiler.passes.split_longs import is_long
from clinfer.compiler.scheduling import Scheduled, StoredSchedule, schedule_all
from clinfer.compiler.tracing import Tracer
from clinfer.errors import InputError, ModelError
from clinfer.executable import Command, Executable, HostStep, Linkage, NextStage, Operand, Signature
from clinfer.executable.linkage import HostFunction
from clinfer.formats.model import Part, Stage
from clinfer.graph import Constant, Graph, Layer, Tensor
from clinfer.graph.guards import Guards
from clinfer.kernels import Target
from clinfer.kernels.chains import PersistentKernel, WorkStealingChain

_VERDICTS_KEPT = 1 << 14

Tune = Callable[[Sequence[Fused], Guards], None]
"""Called with an executable's kernels, before their schedules are looked up."""

log = logging.getLogger("clinfer")


@dataclass(frozen=True, eq=False)
class Compilation:
    """An executable, with what it was made from, for the tools that explain it. No partition means the host."""

    executable: Executable
    linkage: Linkage
    stage: Stage
    partition: Partition | None
    scheduled: Mapping[Group, Scheduled]
    places: Mapping[Tensor, Operand]
    guards: Guards
    symbolic: bool
    """Whether it was traced with formulas."""

    @property
    def refused(self) -> list[tuple[Layer, str]]:
        """The layers that fall back to the host, each with the reason."""
        groups = [group for _, group in self.partition.each_group()] if self.partition else []
        refused = [(layer, group.refusal) for group in groups if group.refusal for layer in group.anchor.layers]
        if self.stage.host_layer and self.stage.fallback:
            refused.append((self.stage.host_layer, self.stage.fallback))
        return list(dict.fromkeys(refused))

    def on_host(self, graph: Graph | None = None) -> tuple[Executable, Linkage]:
        """The same stage, with NumPy computing its graph or another of the same inputs and outputs."""
        assembly, graph = Assembly(), graph or self.stage.graph
        commands, outputs = tuple(assembly.evaluated(graph)), assembly.outputs(graph.outputs)
        parts = {"buffers": tuple(assembly.buffers), "inputs": assembly.inputs(graph), "outputs": outputs}
        executable = dataclasses.replace(self.executable, commands=commands, **parts)  # type: ignore[arg-type]
        return executable, self.linkage._replace(weights=assembly.weights)


class Compiler:
    """The compiler of one model for one target.

    Without a target it compiles for the host, with every dimension fixed: that is the reference back end.
    """

    def __init__(
        self, options: Options, target: Target | None, chain: PersistentKernel | WorkStealingChain | None = None
    ) -> None:
        self.options, self.target, self.chain = options, target, chain
        self.stored_schedule: StoredSchedule = lambda key, usable: None
        self.last_failure: Signature | None = None
        """The shapes for which tracing would fail as it last did."""
        self.entries: WeakValueDictionary[str, EntryPoint] = WeakValueDictionary()
        self._verdicts: dict[object, Any] = {}

    entry_point = staticmethod(entry_point)

    def compile(self, entry: EntryPoint, values: Mapping[str, Any], tune: Tune | None = None) -> Compilation:
        """For these values, and for all others that pass the guards. The arrays among them must be on the host."""
        self.last_failure = None
        tracer = self._tracer(entry, values, symbolic=self.target is not None)
        with tracer.guards.active():
            try:
                traced = self._trace(tracer)
            except (ModelError, InputError) as error:
                self.last_failure = tracer.signature()
                if not tracer.has_dims:
                    raise
                traced, cause = None, str(error)
            else:
                cause = "its dimensions depend on each other in too many ways"
            if traced:
                return self._finish(tracer, *traced, tune)
        # With plain numbers, either the formulas were what failed, or the error can name the sizes.
        fixed = self._tracer(entry, values, symbolic=False)
        with fixed.guards.active():
            traced = self._trace(fixed)
            assert traced
            log.info("compiling for one shape alone: %s", cause)
            return self._finish(
                fixed, *traced, tune, dict.fromkeys(tracer.signature().names.values(), tracer.guards.layers)
            )

    def trace_again(
        self, entry: EntryPoint, values: Mapping[str, Any], symbolic: bool
    ) -> tuple[HostFunction | None, tuple[Part | None, ...]]:
        """The host step of an executable that holds for these values, and its rest and bodies, by tracing alone."""
        tracer = self._tracer(entry, values, symbolic)
        with tracer.guards.active():
            stage = tracer.trace()
        assert stage
        tracer.forget_values()
        return self._host_step(tracer, stage), (stage.rest, *stage.host_bodies)

    def _tracer(self, entry: EntryPoint, values: Mapping[str, Any], symbolic: bool) -> Tracer:
        return Tracer(entry, values, self.options.ranges, symbolic, bool(self.target and self.target.warp_groups))

    def _trace(self, tracer: Tracer) -> tuple[Stage, Partition | None] | None:
        stage = tracer.trace()
        if stage is None or self.target is None:
            return (stage, None) if stage else None
        graph, caches = stage.graph, list[CacheUse]()
        if self.options.reuse_tensors:
            later = graph.inputs if stage.host_step else stage.rest.needs if stage.rest else ()
            variables = [each for each in tracer.entry.variables if self._is_writable(graph.outputs.get(each.output))]
            graph, caches = use_caches(graph, variables, later, not stage.host_step and not stage.rest)
        return stage, self.partition(graph, caches)

    def _is_writable(self, x: Tensor | None) -> bool:
        """Whether kernels have its type, as they must to update it where it lies."""
        assert self.target
        return x is None or ((self.target.longs or not is_long(x)) and (self.target.doubles or x.dtype != "float64"))

    def partition(self, graph: Graph, caches: Sequence[CacheUse] = ()) -> Partition:
        assert self.target
        graph = Graph(graph.inputs, {name: tensor for name, tensor in graph.outputs.items() if tensor.op != "dims"})
        if isinstance(self.chain, WorkStealingChain) and self.options.reuse_tensors and not caches:
            graph = split_batch(graph)
        return partition(graph, self.options, self.target, self._verdict, caches=caches)

    def schedule(self, kernels: Sequence[Fused]) -> list[Scheduled]:
        assert self.target
        return schedule_all(kernels, self.target, self.stored_schedule)

    def _finish(
        self,
        tracer: Tracer,
        stage: Stage,
        cut: Partition | None,
        tune: Tune | None,
        pins: Mapping[str, tuple[Layer, ...]] | None = None,
    ) -> Compilation:
        assembly = Assembly(self.target.max_allocation) if self.target else Assembly()
        scheduled: dict[Group, Scheduled] = {}
        if cut is None:
            commands, outputs = tuple(assembly.evaluated(stage.graph)), stage.graph.outputs
        else:
            kernels = cut.each_kernel()
            if tune:
                tune(kernels, tracer.guards)
            scheduled = dict(zip((each.group for each in kernels), self.schedule(kernels), strict=True))
            commands = self._chained(assembly.commands(cut, scheduled), assembly)
            outputs = {name: cut.graph.outputs.get(name, tensor) for name, tensor in stage.graph.outputs.items()}
            for cache in cut.caches:
                del outputs[cache.output]
        results, signature = assembly.outputs(outputs), tracer.signature()
        rest = stage.rest and self._entry(tracer, stage, stage.rest, {}, tracer.entry.variables)
        layers = (stage.host_layer,) if stage.host_layer else ()
        call = stage.host_call() if stage.host_step and stage.host_call and self.target else None
        bodies = tuple(self._entry(tracer, stage, part, stage.arguments) for part in stage.host_bodies if call)
        starts = tuple(NextStage(each.name, each.needs) for each in bodies)
        executable = Executable(
            signature if pins is None else dataclasses.replace(signature, pins=pins),
            tuple(assembly.buffers),
            assembly.inputs(cut.graph if cut else stage.graph),
            results,
            commands,
            HostStep(tracer.entry.name, layers, call, starts) if stage.host_step else None,
            NextStage(rest.name, rest.needs) if rest else None,
        )
        tracer.forget_values()
        linkage = Linkage(assembly.weights, self._host_step(tracer, stage), rest, bodies)
        return Compilation(executable, linkage, stage, cut, scheduled, assembly.places, tracer.guards, tracer.symbolic)

    def _chained(self, commands: Sequence[Command], assembly: Assembly) -> tuple[Command, ...]:
        if isinstance(self.chain, WorkStealingChain):
            return chained_on_cpu(commands, assembly.scheduled, self.chain)
        return (
            chained_on_gpu(commands, assembly.scheduled, self.chain, assembly.buffers)
            if self.chain
            else tuple(commands)
        )

    def _host_step(self, tracer: Tracer, stage: Stage) -> HostFunction | None:
        step, inner = stage.host_step, {}
        if step is None:
            return None

        def entry_of(part: Part) -> EntryPoint:
            if part not in inner:
                inner[part] = self._entry(tracer, stage, part, stage.arguments)
            return inner[part]

        def run(values: dict[str, Any], run_entry: Callable[[Any, dict[str, Any]], object]) -> None:
            step(values, lambda part, given: run_entry(entry_of(part), given))

        return run

    def _entry(
        self,
        tracer: Tracer,
        stage: Stage,
        part: Part,
        arguments: Mapping[str, Tensor],
        variables: tuple[Feedback, ...] = (),
    ) -> EntryPoint:
        patterns = tracer.patterns_after(stage, part, arguments) if self.target else {}
        return EntryPoint(part, patterns, False, variables, tracer.entry.model).shared(self.entries)

    def _verdict(self, test: Callable[[Constant], Any], constant: Constant) -> Any:
        """Remembered, so that another size class does not read the weights again."""
        key = (test, constant.key)
        if key not in self._verdicts:
            if len(self._verdicts) >= _VERDICTS_KEPT:
                self._verdicts.clear()
            self._verdicts[key] = test(constant)
        return self._verdicts[key]
