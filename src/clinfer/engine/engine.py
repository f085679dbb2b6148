"""Compiles and loads what a run turns out to need."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from clinfer.compiler.entry_points import EntryPoint, entry_point
from clinfer.compiler.options import Options
from clinfer.errors import DeviceError, OptionError, UnsupportedError
from clinfer.executable.codecs import Damaged
from clinfer.formats.model import Model, Values, unsupported_message
from clinfer.graph import Layer
from clinfer.opencl import Context
from clinfer.progress import Progress, silent
from clinfer.runtime.executor import Executor
from clinfer.runtime.loading import load
from clinfer.runtime.recording import Recorder
from clinfer.runtime.refusals import LaunchRefused
from clinfer.runtime.resources import Resources
from clinfer.runtime.runner import Runner
from clinfer.runtime.slots import Allocate
from clinfer.targets.target import Target

if TYPE_CHECKING:  # A run that compiles nothing imports none of these, and one from a compiled file no cache either.
    from clinfer.compiler.compiler import Compilation, Compiler
    from clinfer.compiler.describe import Fused
    from clinfer.engine.archive import Archive
    from clinfer.engine.confirming import Comparison
    from clinfer.graph.guards import Guards
    from clinfer.kernels.chains import PersistentKernel, WorkStealingChain
    from clinfer.tuning import Choice, Tuner, TuningResult

log = logging.getLogger("clinfer")


class Engine:
    """A runner together with the compiler that supplies it. Without a context and a target, all runs on the host."""

    def __init__(
        self,
        options: Options,
        context: Context | None = None,
        target: Target | None = None,
        tuner: Tuner | None = None,
        progress: Progress = silent,
        checked: Callable[[], Target] | None = None,
    ) -> None:
        """If `target` is only presumed, `checked` gives the true one. It is called before anything is built."""
        if options.bfloat16 and target and not target.cpu:
            raise OptionError(f"precision='bf16' is for the 'cpu' family, not {target.family!r}: use 'fp16'")
        self._checked = checked
        self.options, self.tuner = options, tuner
        self.target, self.chains, self.resources = target, bool(target and target.chains), None
        self.entries: WeakValueDictionary[str, EntryPoint] = WeakValueDictionary()
        """Those of later stages, by name."""
        if context and target:
            self._aim(context, target)
            self.resources = Resources(
                context,
                options.share_scratch,
                options.reuse_tensors,
                target.flush_period,
                progress,
            )
            self.resources.replays = target.replays
            if target.maps_memory:
                self.resources.map_transfers()
        self.tuning_results: list[TuningResult] = []
        self.comparisons: list[Comparison] = []
        """Of whole executables, with the winners of tuning and without."""
        self.compilations: WeakKeyDictionary[Executor, Compilation] = WeakKeyDictionary()
        self.on_host: WeakKeyDictionary[Executor, Sequence[tuple[Layer, str]]] = WeakKeyDictionary()
        """The layers of each executor that fall back to the host, with the reasons."""
        self.compiled = 0
        """The count of executables made so far."""
        self.restored = 0
        """The count of those that came from the cache instead."""
        self._uses_cache = bool(context and context.cache and tuner)
        self._models: dict[str, Model] = {}
        self._archives: dict[str, Archive | None] = {}
        self.runner = Runner(context.queue if context else None)
        self._announced: set[str] = set()

    @property
    def loaded(self) -> int:
        """The count of executables so far, whether compiled or from the cache."""
        return self.compiled + self.restored

    @functools.cached_property
    def compiler(self) -> Compiler:
        from clinfer.compiler.compiler import Compiler

        compiler = Compiler(self.options, self.target, self._chain())
        compiler.entries = self.entries
        if self.tuner:
            compiler.stored_schedule = functools.partial(_stored_schedule, self.tuner)
        return compiler

    @property
    def settings(self) -> object:
        """What executables depend on besides the options. A device that refuses a kernel changes it."""
        return self.target, self.chains

    def _aim(self, context: Context, target: Target) -> None:
        self._retarget(dataclasses.replace(target, max_allocation=context.device.max_allocation), target.chains)

    def _retarget(self, target: Target, chains: bool) -> None:
        self.target, self.chains = target, chains
        if "compiler" in vars(self):
            self.compiler.target, self.compiler.chain = target, self._chain()

    def _chain(self) -> PersistentKernel | WorkStealingChain | None:
        from clinfer.kernels.chains import PersistentKernel, WorkStealingChain

        if not (self.target and self.chains):
            return None
        return WorkStealingChain(self.target) if self.target.cpu else PersistentKernel(self.target)

    def _target_holds(self) -> bool:
        """False if it was presumed, and has now turned out otherwise."""
        before = self.target
        if self._checked and self.resources:
            self._aim(self.resources.context, self._checked())
            self._checked = None
        return self.target == before

    def open(self, model: Model) -> EntryPoint:
        """Where the model's runs begin. Layers that are known to fall back to the host are told of or refused now."""
        self.check_host_layers([(node.layer, node.reason) for node in model.host_nodes if not node.drives])
        entry = entry_point(model)
        self._models[entry.model] = model
        return entry

    def prepare(self, model: Model, entry: EntryPoint) -> None:
        """Compiles and loads all that the shapes within the ranges need. `model` has numbers for pinned dimensions."""
        from clinfer.engine.preparing import prepare

        if self.resources:
            prepare(self, model, entry)

    def do_without_cache(self) -> None:
        """From now on every executor has its compilation."""
        if self._uses_cache and self.restored:
            self.runner.clear()
        self._uses_cache = False

    def _archive(self, entry: EntryPoint) -> Archive | None:
        if not (self._uses_cache and self.tuner and self.resources and self.resources.context.cache):
            return None
        if entry.model not in self._archives:
            from clinfer.engine.archive import Archive
            from clinfer.engine.cache import ExecutableCache

            cache = ExecutableCache.beside(self.resources.context.cache)
            folder = cache.folder_of(self._models[entry.model].origin)
            self._archives[entry.model] = Archive(cache, folder, self.tuner._peek) if folder else None
        return self._archives[entry.model]

    def run(
        self, entry: EntryPoint, values: Values, recorder: Recorder, allocate: Allocate | None = None
    ) -> Container[str]:
        """Adds the results to `values`, and names those that the last stage made afresh."""
        while True:
            given = dict(values)
            try:
                return self.runner.run(self.make, entry, values, recorder, allocate)
            except LaunchRefused as error:
                self.runner.clear()
                self.fall_back(error)
                values.update(given)

    def compile(self, entry: EntryPoint, values: Values) -> Compilation:
        tunes = self.tuner is not None and self.tuner.mode == "update"
        while True:
            try:
                compilation = self.compiler.compile(entry, values, self._tune if tunes else None)
                if self._target_holds():
                    return compilation
            except DeviceError as error:
                self.fall_back(error)

    def make(
        self, entry: EntryPoint, values: Values, compile: Callable[[EntryPoint, Values], Compilation] | None = None
    ) -> Executor:
        """From the cache, or else by compiling."""
        archive, is_damaged = self._archive(entry), False
        while True:
            try:
                if archive and not is_damaged and (executor := self._restore(archive, entry, values)):
                    return executor
                compilation = (compile or self.compile)(entry, values)
                self.check_host_layers(compilation.refused)
                if archive is None:
                    return self.load(compilation)
                with archive.keeping(self, entry, values, compilation) as kept:
                    return self.load(kept)
            except Damaged as error:
                is_damaged = True
                log.info("compiling again, as the cache is damaged: %s", error)
            except DeviceError as error:
                self.fall_back(error)

    def _restore(self, archive: Archive, entry: EntryPoint, values: Values) -> Executor | None:
        assert self.tuner
        # Tuning needs the kernels' computations, to see which of them lack a result.
        if self.tuner.mode == "update" or (found := archive.find(self, entry, values)) is None:
            return None
        if not self._target_holds():
            return self._restore(archive, entry, values)
        self.check_host_layers(found.refused)
        executor = load(found.executable, found.linkage, self.resources)
        self.on_host[executor] = found.refused
        for key, _, used in found.lookups:  # The tuner counts as it would have for the compiler.
            self.tuner.lookup(key, None if used else lambda choice: False)
        self.restored += 1
        log.debug("took an executable of %d launches from the cache", executor.launch_count)
        return executor

    def load(self, compilation: Compilation) -> Executor:
        executor = load(compilation.executable, compilation.linkage, self.resources)
        self.compilations[executor], self.on_host[executor] = compilation, compilation.refused
        self.compiled += 1
        log.debug("compiled %d kernels as %d launches", len(compilation.scheduled), executor.launch_count)
        return executor

    def _tune(self, kernels: Sequence[Fused], guards: Guards) -> None:
        from clinfer.engine.tuning_tasks import at_typical_shape, tasks_for

        assert self.tuner and self.resources
        trial = at_typical_shape(guards)
        with trial.active():
            tasks = tasks_for(kernels, self.compiler, self.resources, trial.values, self.tuner.level)
            labels = {task.label for task in tasks}
            of_other_executables = [label for label in self.tuner.postponed if label not in labels]
            is_chained = self.chains and self.resources.chains and self.target and self.target.cpu
            confirm = functools.partial(self._confirm, kernels, trial.values) if is_chained else None
            self.tuning_results += self.tuner._tune(tasks, confirm)
            self.tuner.postponed += of_other_executables

    def _confirm(self, kernels: Sequence[Fused], dims: Mapping[str, int], winners: Mapping[str, Choice]) -> bool:
        from clinfer.engine.confirming import compare_whole
        from clinfer.kernels.chains import WorkStealingChain

        assert self.tuner and self.resources and self.target
        stored = self.tuner._peek
        schedules = (
            lambda key, usable: stored(key),
            lambda key, usable: winners[key].schedule if key in winners else stored(key),
        )
        self.comparisons.append(compare_whole(kernels, schedules, WorkStealingChain(self.target), self.resources, dims))
        return self.comparisons[-1].is_gain

    def fall_back(self, error: DeviceError) -> None:
        """From now on, executables keep below the limit that the error showed. Any other error is raised again."""
        from clinfer.engine.fallback import lacks_resources, smaller_target

        if self.target is None or self.resources is None:
            raise error
        smaller = smaller_target(self.target, error)
        if self.chains and not self.target.cpu and lacks_resources(error):
            self._retarget(self.target, False)
        elif smaller != self.target:
            self._retarget(smaller, self.chains)
        else:
            raise error
        log.info("compiling again with smaller kernels: %s", error)

    def check_host_layers(self, refused: Sequence[tuple[Layer, str]]) -> None:
        if not refused or self.target is None:
            return
        if not self.options.backends.fallback:
            raise UnsupportedError(
                unsupported_message(refused) + "\nAdd 'reference' to the back ends to run them on the host."
            )
        news = {layer.operator: reason for layer, reason in refused if layer.operator not in self._announced}
        if news:
            self._announced.update(news)
            log.warning("running on the host: %s", "; ".join(f"{name} ({reason})" for name, reason in news.items()))

    def release(self) -> None:
        self.runner.clear()
        if self.resources:
            self.resources.release()


def _stored_schedule(tuner: Tuner, key: str, usable: Callable[[str], object]) -> str | None:
    choice = tuner.lookup(key, lambda choice: bool(usable(choice.schedule)))
    return choice.schedule if choice else None
