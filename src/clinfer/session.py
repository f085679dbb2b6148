"""A model, loaded on a device."""

from __future__ import annotations

import copy
import functools
import logging
import os
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, Self
from weakref import WeakSet

import numpy as np

from clinfer.choices import BACKENDS, PRECISION, Choices, refuse
from clinfer.engine.dims import check_bounds
from clinfer.engine.entries import Entry
from clinfer.engine.feeds import blamed, checked_feeds
from clinfer.engine.opening import open_model
from clinfer.engine.reruns import Rerun
from clinfer.errors import ClosedError, DeviceError, Error, InputError, ModelError, OptionError
from clinfer.formats import ModelSource
from clinfer.formats.model import Model, Picture, TensorInfo, Values
from clinfer.graph import Array
from clinfer.opencl import Context, Device, DeviceArray, ProgramCache
from clinfer.opencl.device import start_drivers_ahead
from clinfer.opencl.quirks.fixed_addresses import FIXED_ADDRESSES
from clinfer.opencl.quirks.lasting_failures import LASTING_FAILURES
from clinfer.opencl.quirks.quirk import Quirk
from clinfer.progress import Progress, silent
from clinfer.recipe import Recipe
from clinfer.runtime.recording import UNWATCHED, Recorder
from clinfer.runtime.slots import Allocate
from clinfer.runtime.state import State
from clinfer.runtime.transfers import downloaded
from clinfer.tuning import LEVELS, Level

if TYPE_CHECKING:
    from clinfer.compiled.model import CompiledModel
    from clinfer.compiler.entry_points import EntryPoint
    from clinfer.engine.engine import Engine
    from clinfer.opencl import SharedArray
    from clinfer.runtime.profile import Profile
    from clinfer.runtime.streaming import Pipeline
    from clinfer.targets.target import Target
    from clinfer.tuning import Tuner

log = logging.getLogger("clinfer")

_CLOSED = "this Session is closed"
_NO_DEVICE = "device arrays need a back end that uses the device"
_FORGETS = (
    "the model has recurrent state, and each run starts it from zero: "
    "pass state='auto' to keep it between runs, as LiteRT does"
)
_SLOW_TO_TRACE = 20
"""Layers. A larger model is traced while the driver is still being checked."""


class Session:
    """A model on a device. It is compiled at the first run or by `prepare`, once for each of a few size classes.

    Threads may share a session; their runs take turns. docs/api.md describes every option.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | int | Device | Context = "auto",
        precision: Literal["fp32", "fp16", "bf16"] = PRECISION,
        backends: Sequence[str] = BACKENDS,
        tuning: Level | None = None,
        tuning_file: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        *,
        tuning_budget: float | None = None,
        keep_fp32: Collection[str] = (),
        signature: str | None = None,
        family: str | None = None,
        share_scratch: bool = True,
        reuse_tensors: bool = True,
        chain_kernels: bool = True,
        progress: Progress = silent,
        quirks: bool = True,
        dims: Mapping[str, int | tuple[int, int]] | None = None,
        state: Literal["auto"] | Mapping[str, str] | None = None,
        pictures: Mapping[str, Picture] | Picture | None = None,
    ) -> None:
        if isinstance(model, bytearray | memoryview):
            model = bytes(model)
        choices = self._choices = Choices(
            precision, backends, keep_fp32, family, share_scratch, reuse_tensors, chain_kernels, dims, state, pictures
        )
        on_host = choices.options.backends.device is None
        refuse(tuning not in (None, *LEVELS), f"tuning is None or one of {', '.join(LEVELS)}, not {tuning!r}")
        refuse(tuning_budget is not None and tuning is None, "tuning_budget needs a tuning level")
        refuse(not isinstance(tuning_file, str | os.PathLike | None), f"tuning_file is a path, not {tuning_file!r}")
        refuse(not isinstance(quirks, bool), f"quirks is True or False, not {quirks!r}")
        refuse(isinstance(device, Context) and threads is not None, "give threads to the Context, not with one")
        if on_host:
            for_devices = {
                "precision": precision != "fp32",
                "tuning": tuning,
                "tuning_file": tuning_file,
                "threads": threads,
            }
            for_devices |= {"device": device not in ("auto", "cpu"), "family": family}
            given = ", ".join(name for name, value in for_devices.items() if value)
            refuse(
                given, f"the reference back end comes first and runs everything in NumPy, so it cannot honour {given}"
            )

        if not on_host and isinstance(model, str | os.PathLike) and os.path.isfile(model):
            start_drivers_ahead(device)
        cache = None if on_host else device.cache if isinstance(device, Context) else ProgramCache()
        opened = open_model(model, signature, recurrent=state is not None, cache=cache)
        if opened.compiled:
            refuse(tuning, "a compiled file holds its schedules, so it cannot honour tuning: tune the model itself")
            refuse(tuning_file, "a compiled file holds its schedules, so it cannot honour a tuning_file")
        from clinfer.engine.engine import Engine  # Only now, so that it loads while the drivers do.

        self._signatures = choices.apply(opened)
        self._quirks = quirks and (device.quirks if isinstance(device, Context) else True)
        others = {"tuning": tuning, "threads": threads, "tuning_budget": tuning_budget, "signature": signature}
        self._recipe = Recipe(model, device, tuning_file, **choices.arguments(), **others, quirks=self._quirks)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._pipelines: WeakSet[Pipeline] = WeakSet()
        self._engine: Engine | None = None
        self._rerun: Rerun | None = None
        self._latest: object = None
        self._context: Context | None = None
        self._owns_context = not isinstance(device, Context)
        try:
            if on_host:
                self._engine = Engine(choices.options)
            else:
                context = self._context = _open(device, threads, choices.options.backends.needs_cpu, quirks)
                if opened.compiled:
                    self._engine = self._file_engine(context, opened.compiled, progress)
                else:
                    self._engine = self._model_engine(context, tuning, tuning_file, tuning_budget, progress)
            self._state = self._engine.resources.state if self._engine.resources else State(None)
            self._entries: dict[str | None, Entry] = {}
            self._default = self._entry(None)
        except BaseException:
            self.close()
            raise

    def _model_engine(
        self, context: Context, tuning: Level | None, tuning_file: Any, budget: float | None, progress: Progress
    ) -> Engine:
        from clinfer.engine.engine import Engine
        from clinfer.engine.trials import proven
        from clinfer.targets.recognition import presumed_target, target_for
        from clinfer.tuning import Tuner

        choices, quirks = self._choices, self._quirks
        mode: Literal["use", "update"] = "update" if tuning else "use"
        tuner = Tuner(context, tuning_file, mode=mode, level=tuning or "rapid", budget=budget, progress=progress)

        def checked() -> Target:
            return proven(context, target_for(context, choices.family, quirks=quirks, chains=choices.chains))

        overlaps = quirks and not (choices.family or tuning) and len(self._signatures.default.layers) > _SLOW_TO_TRACE
        target = presumed_target(context, choices.chains) if overlaps else None
        engine = Engine(choices.options, context, target or checked(), tuner, progress, checked if target else None)
        return self._with_quirks(engine, lambda quirk: quirks and quirk.is_on(context))

    def _file_engine(self, context: Context, file: CompiledModel, progress: Progress) -> Engine:
        from clinfer.engine.drivers import quirks_for
        from clinfer.engine.file_engine import FileEngine

        engine = FileEngine(file, self._choices.options, context, self._quirks, progress)
        return self._with_quirks(engine, quirks_for(file, context, self._quirks))

    def _with_quirks(self, engine: Engine, on: Callable[[Quirk], bool]) -> Engine:
        """Those that concern only how kernels are launched."""
        assert engine.resources
        if on(LASTING_FAILURES):
            engine.resources.check_last_launch_only()
        engine.resources.gathers_uploads = not engine.resources.context.device.shares_host_memory
        # An application may use its own context unseen.
        engine.resources.fixed_addresses = on(FIXED_ADDRESSES) and self._owns_context
        return engine

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._default.declared.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._default.declared.outputs

    @property
    def pictures(self) -> dict[str, Picture]:
        """The inputs that take frames, each with the `size` that the model gets."""
        return dict(self._default.model.pictures)

    @property
    def signatures(self) -> tuple[str, ...]:
        """The names of a TFLite model's signatures. They share the session's weights and its state."""
        return tuple(self._default.model.signatures)

    def inputs_of(self, signature: str) -> tuple[TensorInfo, ...]:
        return self._entry(signature).declared.inputs

    def outputs_of(self, signature: str) -> tuple[TensorInfo, ...]:
        return self._entry(signature).declared.outputs

    @property
    def context(self) -> Context | None:
        """None if everything runs on the host."""
        return self._context

    @property
    def device(self) -> Device | None:
        return self._context.device if self._context else None

    @property
    def tuner(self) -> Tuner | None:
        """Tells the tuning file's path, and its hits, misses and unused rows. None for a compiled file."""
        return self._open_engine().tuner

    def prepare(self, *, signature: str | None = None) -> None:
        """Compiles now all that the shapes within `dims` need, so that no later run has to."""
        entry = self._entry(signature)
        with self._lock:
            engine = self._open_engine()
            try:
                engine.prepare(entry.declared, entry.start)
            except MemoryError as error:
                raise DeviceError(f"the host is out of memory: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a compiled file, which a `Session` opens with no model and no compiler. docs/compiled.md has more.

        It holds what `prepare` compiles, and whatever else the runs so far have needed.
        """
        from clinfer.compiled.file import write
        from clinfer.executable.codecs import Damaged

        refuse(not isinstance(path, str | os.PathLike), f"save takes a path, not {type(path).__name__}")
        refuse(os.path.exists(path) and not os.path.isfile(path), f"cannot write {path}: it is not a regular file")
        is_model = self._default.model.compiled is None and self._recipe.is_model(path)
        refuse(is_model, f"{path} is the model itself, which a compiled file cannot replace")
        self._open_engine()
        with self._lock:
            try:
                write(compiled(self), path)
            except Damaged:  # Its weights were to come from the cache, which has lost them.
                self._open_engine().do_without_cache()
                write(compiled(self), path)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_device: bool = False,
        signature: str | None = None,
        into: Mapping[str, SharedArray | DeviceArray] | None = None,
    ) -> dict[str, Any]:
        """The outputs by name, in the model's order, for the caller to keep.

        An input may be a `DeviceArray` of this session's context. With `on_device`, the outputs are too.
        An input may also be a `SharedArray`. The outputs named in `into` are written there, and not returned.
        """
        is_plain = into is None and not on_device
        if is_plain and self._rerun and os.getpid() == self._process:
            with self._lock:
                try:
                    if self._rerun and (outputs := self._rerun(inputs, signature)) is not None:
                        return outputs
                except MemoryError as error:
                    raise DeviceError(f"the host is out of memory: {error}") from error
        entry, context = self._entry(signature), self._context
        if into is not None or (context and context._has_shared_arrays and _has_shared(inputs)):
            return self._run_shared(entry, inputs, {} if into is None else into, on_device)
        values = self._checked(entry, inputs)
        if not on_device:
            return self._run(entry, values, may_repeat=True)
        if context is None:
            raise OptionError(_NO_DEVICE)
        outputs = self._run(entry, values, context.buffer)
        return {name: _on_device(context, name, value) for name, value in outputs.items()}

    def _run_shared(self, entry: Entry, inputs: Mapping[str, Any], into: Mapping[str, Any], on_device: bool) -> Values:
        from clinfer.engine.shared_runs import run_shared

        if (context := self._context) is None:
            raise OptionError(_NO_DEVICE)

        def run(feeds: Mapping[str, Any]) -> Values:
            outputs = self._run(entry, self._checked(entry, feeds), context.buffer if into or on_device else None)
            return {
                name: _on_device(context, name, each) if on_device or name in into else downloaded(context.queue, each)
                for name, each in outputs.items()
            }

        with self._lock:
            return run_shared(context, entry.declared, inputs, into, run)

    def stream(
        self, inputs: Iterable[Mapping[str, Any]], *, signature: str | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """What `run` gives for each item, in order. An error comes at its item's place, and ends the stream.

        On a device with memory of its own, the next item is taken and uploaded while the last one is computed, unless
        plain runs prove quicker.
        """
        entry = self._entry(signature)
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
            raise InputError(f"stream takes an iterable of dicts of name to array, not {type(inputs).__name__}")
        return self._stream(entry, signature, iter(inputs))

    def _stream(
        self, entry: Entry, signature: str | None, items: Iterator[Mapping[str, Any]]
    ) -> Generator[Values, None, None]:
        def plain(items: Iterator[Mapping[str, Any]]) -> Iterator[Values]:
            for each in items:
                if self._context and self._context._has_shared_arrays:  # `run` would take them, and a pipeline cannot.
                    self._checked(entry, each)
                yield self.run(each, signature=signature)

        # A pipeline runs ahead of its reader, and the state must not.
        if self._context is None or self._context.device.shares_host_memory or entry.model.variables:
            yield from plain(items)
            return
        from clinfer.runtime.stream_ways import by_the_quicker
        from clinfer.runtime.streaming import Pipeline

        def piped(items: Iterator[Mapping[str, Any]]) -> Iterator[Values]:
            return pipeline.results(self._checked(self._entry(signature), each) for each in items)

        self._open_engine()
        with closing(Pipeline(self._context, functools.partial(self._run, entry))) as pipeline:
            self._pipelines.add(pipeline)
            yield from by_the_quicker(items, piped, plain)

    def profile(self, inputs: Mapping[str, Any], *, signature: str | None = None) -> Profile:
        """Times each launch of one run, after another to warm up. The state stays as it is."""
        from clinfer.runtime.profile_recorder import ProfileRecorder

        entry = self._entry(signature)
        values = self._checked(entry, inputs)
        with self._lock:
            for _ in range(2):
                self._open_engine()
                recorder = ProfileRecorder(self._context)
                try:
                    self._run(entry, dict(values), recorder=recorder, advances=False)
                except BaseException:
                    if self._context:  # The next run is on another queue, and would race with what is left on this.
                        recorder.queue(self._context).wait()
                    raise
            if self._context:
                self._context.wait()  # Weights go through its own queue.
            return recorder.profile()

    def reset_state(self) -> None:
        """Puts the state back to what it was before the first run."""
        self._open_engine()
        with self._lock:
            self._state.replace({})

    def get_state(self) -> dict[str, Array]:
        """A copy of the state, by name."""
        self._open_engine()
        with self._lock:
            return self._signatures.whole_state(self._open_engine().options.ranges, self._state).get()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces the whole state by a copy of what `get_state` gave, here or in another session of the model."""
        self._open_engine()
        with self._lock:
            self._signatures.whole_state(self._open_engine().options.ranges, self._state).set(state, self._on_host)

    def _on_host(self, value: Any) -> Any:
        return _copied(self._context, value, None)

    def _entry(self, signature: str | None) -> Entry:
        self._open_engine()  # Before the lock, which a forked child may have inherited taken.
        if not isinstance(signature, str | None) or signature not in self._entries:
            with self._lock:
                model = self._signatures.model(signature)
                if model.signature not in self._entries:
                    if model.forgets_state and not any(each.model.forgets_state for each in self._entries.values()):
                        log.warning(_FORGETS)
                    self._entries[model.signature] = Entry(model, self._open_engine(), self._state)
                self._entries[signature] = self._entries[model.signature]
        return self._entries[signature]

    def _checked(self, entry: Entry, inputs: Mapping[str, Any]) -> Values:
        values = checked_feeds(entry.model, inputs)
        if entry.bounds:
            check_bounds(entry.bounds, values)
        for name, value in values.items():
            if isinstance(value, DeviceArray):
                if self._context is None:
                    raise OptionError(_NO_DEVICE)
                if value.buffer.handle.context != self._context.handle:
                    raise InputError(f"the input {name!r} lies in another context than the session's")
        return values

    def _fed(self, inputs: Mapping[str, Any]) -> Values:
        """All that a run would be given, with a copy of the state."""
        values = self._checked(self._entry(None), inputs)
        with self._lock:
            self._default.variables.feed(values, copies=True)
        return values

    def _run(
        self,
        entry: Entry,
        values: Values,
        allocate: Allocate | None = None,
        recorder: Recorder = UNWATCHED,
        advances: bool = True,
        may_repeat: bool = False,
    ) -> Values:
        """With `allocate`, the outputs that are on the device stay there."""
        with self._lock:
            if self._engine is None:
                raise ClosedError(_CLOSED)
            model, variables = entry.model, entry.variables
            if model.variables or self._state.outputs:  # Those may be another signature's.
                variables.feed(values, copies=not advances)
                check_bounds(entry.bounds, values)
            given = dict(values) if may_repeat else None
            try:
                fresh = self._engine.run(entry.start, values, recorder, allocate)
            except ModelError as error:
                raise blamed(error, model, values, variables.shapes()) from None
            except MemoryError as error:
                raise DeviceError(f"the host is out of memory: {error}") from error
            outputs = {}
            for info in model.outputs:
                value = values[info.name]
                outputs[info.name] = value if info.name in fresh else _copied(self._context, value, allocate)
            if advances and model.variables:
                variables.commit(values, fresh, self._on_host)
            earlier, self._rerun, before = self._rerun, None, self._latest
            self._latest = latest = self._engine.runner.latest(entry.start)
            # A state whose shape changes would never take the short way.
            may_recur = latest is before or not model.variables
            if latest and given is not None and may_recur and Rerun.suits(entry, latest[0], given, values):
                self._rerun = Rerun(entry, entry is self._default, *latest, given, self._state)
                if earlier:
                    self._rerun.take_over(earlier, self._engine.runner.executors(entry.start))
            return outputs

    def _open_engine(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise ClosedError(_CLOSED)
        if os.getpid() != self._process:
            raise ClosedError("a Session cannot be used after fork: start worker processes with 'spawn'")
        return engine

    def close(self) -> None:
        """Releases the device's memory now. A `Context` that was passed in stays open."""
        if os.getpid() != self._process:
            return
        with self._lock:
            engine, self._engine = self._engine, None
            self._rerun = self._latest = None
        # Outside the lock, which a stream may be waiting for.
        for pipeline in list(self._pipelines):
            pipeline.close()
        with self._lock:
            if engine:
                engine.release()
            if self._context and self._owns_context:
                self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        """A session pickles as its arguments, less `progress` and its state, and unpickles as a new session."""
        if self._engine is None:
            raise ClosedError(_CLOSED)
        return _unpickled, (self._recipe,)


class _Unopened(Session):
    """A session that could not be unpickled.

    Raises at each use what unpickling met. Raised in unpickling itself, it would hang a `multiprocessing.Pool`.
    """

    def __init__(self, failure: Error) -> None:
        self.failure = failure

    def __getattr__(self, name: str) -> Any:
        is_state = name.startswith("_") and not name.startswith("__")
        raise self.failure.with_traceback(None) if is_state else AttributeError(name)

    def close(self) -> None:
        pass


def _unpickled(recipe: Recipe) -> Session:
    try:
        return Session(**recipe.arguments())
    except Error as error:
        return _Unopened(error)


def internals(session: Session) -> tuple[Model, Engine, EntryPoint]:
    """For clinfer's own tools. Not public."""
    return session._default.model, session._open_engine(), session._default.start


def compiled(session: Session) -> CompiledModel:
    """What `save` writes. Not public."""
    from clinfer.engine.saving import compile_all, with_binaries

    engine, file = session._open_engine(), session._default.model.compiled
    refuse(engine.resources is None, "the reference back end runs on no device, so it compiles nothing to save")
    with session._lock:
        try:
            if file is None:
                entries = (session._entry(each.signature) for each in session._signatures.runnable())
                models = [(each.model, each.start) for each in entries]
                file = compile_all(engine, models, session._choices.state, str(session.device))
            else:
                file = file.as_opened(session._default.model.signature, engine.options.ranges)
            return with_binaries(file, engine, session._quirks)
        except MemoryError as error:
            raise DeviceError(f"the host is out of memory: {error}") from error


def _has_shared(inputs: Mapping[str, Any]) -> bool:
    from clinfer.engine.shared_runs import has_shared

    return has_shared(inputs)


def _copied(context: Context | None, value: Any, allocate: Allocate | None) -> Any:
    """Of an output that the run did not make for the caller, such as an input that passes straight through."""
    if context is None or not isinstance(value, DeviceArray):
        return copy.deepcopy(value)
    if allocate is None:
        return downloaded(context.queue, value)
    buffer = allocate(value.nbytes)
    context.queue.copy(value.buffer, buffer, value.nbytes).wait()
    return DeviceArray(buffer, value.shape, value.dtype)


def _on_device(context: Context, name: str, value: Any) -> DeviceArray:
    if isinstance(value, DeviceArray):
        return value
    numeric = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    refuse(not numeric, f"the output {name!r} is no array of numbers, so it cannot stay on the device")
    return DeviceArray(context.upload(value), value.shape, value.dtype)


def _open(device: str | int | Device | Context, threads: int | None, needs_cpu: bool, quirks: bool) -> Context:
    if needs_cpu and device == "auto":
        device = "cpu"
    context = device if isinstance(device, Context) else Context(device, threads=threads, quirks=quirks)
    refuse(
        needs_cpu and context.device.kind != "cpu", f"the back end 'CpuAcc' needs a CPU device, not {context.device}"
    )
    log.info("running on %s", context.device)
    return context
