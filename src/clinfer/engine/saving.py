"""Makes a compiled model: with a session's engine, or for a device that is only described."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clinfer.compiled.model import CompiledModel, CompiledStage, Settings, Variant, name_of_type
from clinfer.compiler.entry_points import EntryPoint
from clinfer.engine.coverage import Coverage, DependsOnData, Found
from clinfer.engine.dims import pinned
from clinfer.engine.drivers import built, driver_of
from clinfer.engine.engine import Engine
from clinfer.engine.preparing import TooManyExecutables, compiled_or_refused
from clinfer.engine.shape_grid import spans_of
from clinfer.errors import OptionError
from clinfer.executable import Weights
from clinfer.formats.model import Model, Values
from clinfer.graph import Array
from clinfer.graph.fits import LONGEST_SIDE
from clinfer.targets.needs import needs_of

log = logging.getLogger("clinfer")

Opened = Sequence[tuple[Model, EntryPoint]]
"""A model's signatures, the default first."""


def compile_all(engine: Engine, models: Opened, state: Any, device: str) -> CompiledModel:
    """All the executables that the shapes within the engine's ranges need, and those that its runs have needed.

    An engine that has a device builds and launches them, and so finds the limits that only its driver knows.
    """
    ranges, settings, ran = dict(engine.options.ranges), None, _loaded(engine)
    covered = {name: span for model, _ in models for name, span in spans_of(model.fed, ranges).items()}
    frames = (info for model, _ in models for info in model.inputs if info.name in model.pictures)
    covered |= {
        x: (1, LONGEST_SIDE)
        for info in frames
        for x in (info.shape or ())[1:3]
        if isinstance(x, str) and x not in ranges
    }
    while settings != (settings := engine.settings):
        coverage = Coverage(functools.partial(_obtained, engine))
        try:
            for model, entry in models:
                if lists := [info.name for info in model.inputs if info.shape is None and info.dtype.hasobject]:
                    raise DependsOnData(f"the input {lists[0]!r} is a sequence or an optional of any shape")
                engine.prepare(pinned(model, ranges), entry)
                _add(coverage, _loaded(engine))
                coverage.cover(pinned(model, ranges), entry, ranges)
        except OptionError as error:
            if not ran or (type(error) is TooManyExecutables and covered.keys() <= ranges.keys()):
                raise
            log.warning("saving the executables of the runs so far alone: %s", error)
            coverage, covered = Coverage(functools.partial(_obtained, engine)), {}
            _add(coverage, ran)
    return _assembled(engine, models, coverage, state, covered, device)


def with_binaries(compiled: CompiledModel, engine: Engine, quirks: bool) -> CompiledModel:
    """With those of the engine's driver, beside any of other drivers."""
    assert engine.resources
    others = (each for each in compiled.binaries if each.driver != driver_of(engine.resources.context.device))
    return replace(compiled, binaries=(*others, built(compiled, engine.resources, quirks)))


def _loaded(engine: Engine) -> list[tuple[EntryPoint, Found]]:
    return [
        (entry, Found(tuple(map(name_of_type, types)), each.executable, each.linkage, engine.on_host[each]))
        for entry, each, types in engine.runner.loaded()
    ]


def _add(coverage: Coverage, loaded: Iterable[tuple[EntryPoint, Found]]) -> None:
    for entry, found in loaded:
        if not any(each.executable is found.executable for each in coverage.stages.get(entry, ())):
            coverage.add(entry, found)


def _obtained(engine: Engine, entry: EntryPoint, values: Values) -> Any:
    if engine.resources is None:
        compilation = compiled_or_refused(engine, entry, values)
        engine.check_host_layers(compilation.refused)
        return compilation.executable, compilation.linkage, compilation.refused
    make = functools.partial(engine.make, compile=functools.partial(compiled_or_refused, engine))
    executor, _ = engine.runner.select(make, entry, values)
    return executor.executable, executor.linkage, engine.on_host[executor]


def _assembled(
    engine: Engine, models: Opened, coverage: Coverage, state: Any, covered: Mapping[str, tuple[int, int]], device: str
) -> CompiledModel:
    target, options = engine.target, engine.options
    assert target and options.backends.device
    found = {entry: coverage.stages.get(entry, []) for entry in (*(entry for _, entry in models), *coverage.stages)}
    stages = {x.name: CompiledStage(x.name, x.needs, tuple(map(_variant, each))) for x, each in found.items()}
    executables = [each for variants in found.values() for each in variants]
    sources = {x.key: each.linkage for each in executables for x in each.executable.buffers if isinstance(x, Weights)}

    def weights(wanted: Weights) -> Iterable[Array]:
        return sources[wanted.key].weights(wanted)

    precision, kept = options.precision, tuple(sorted(options.keep_fp32))
    return CompiledModel(
        tuple(replace(model, start=stages[entry.name]) for model, entry in models),
        stages,
        weights,
        Settings(precision, kept, options.backends.device, target.family, options.reuse_tensors, state, options.ranges),
        covered,
        device,
        needs_of((each.executable for each in executables), target),
        target.flush_period,
        divides_exactly=target.correctly_rounded_division,
    )


def _variant(found: Found) -> Variant:
    return Variant(found.types, found.executable.signature, lambda: found.executable, tuple(found.on_host))
