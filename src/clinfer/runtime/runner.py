"""Runs a model stage by stage, each by the executable whose guards its values pass."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from clinfer.opencl import DeviceArray, Queue
from clinfer.runtime.executor import Executor, Numbers
from clinfer.runtime.recording import Recorder
from clinfer.runtime.slots import Allocate
from clinfer.runtime.transfers import downloaded

EXECUTABLES_KEPT = 32
"""For each stage. Size classes are few, but a dimension that is pinned makes one for each of its values."""
SHAPES_KEPT = 256
"""Those whose numbers are remembered. Working them out again takes some microseconds."""

MANY_VALUES = 16
"""Beyond so many, as in a decoder, testing the guards is quicker than looking the shapes up."""

_SHAPE_AND_TYPE, _TYPE = operator.attrgetter("shape", "dtype"), operator.attrgetter("dtype")

Values = dict[str, Any]


class StageStart(Protocol):
    """Where a stage begins."""

    @property
    def needs(self) -> Sequence[str]:
        """The values whose shape and type it may depend on."""


Make = Callable[[Any, Values], Executor]
"""Gives an executor for an entry and values that none so far holds for."""


class _Stage:
    """The executors of one stage, the latest used last, each with the types of the values that it was made for."""

    def __init__(self) -> None:
        self.executors: dict[Executor, object] = {}
        self.recent: dict[object, tuple[Executor, Numbers]] = {}
        self.last: tuple[Executor, Numbers] | None = None

    def continued(self, needed: Sequence[Any], values: Values) -> tuple[Executor, Numbers] | None:
        """The last executor, if it holds for these values too."""
        if self.last is None:
            return None
        executor, before = self.last
        try:
            if list(map(_TYPE, needed)) != self.executors.get(executor):
                return None
        except AttributeError:
            return None
        numbers = executor.match(values)
        if numbers is not None and numbers != before:
            self.last = executor, numbers
        return None if numbers is None else self.last


class Runner:
    """The executors of a model's stages, and the loop that runs them. `queue` is the device's, if there is one."""

    def __init__(self, queue: Queue | None) -> None:
        self._queue = queue
        self._stages: WeakKeyDictionary[StageStart, _Stage] = WeakKeyDictionary()

    def run(
        self, make: Make, entry: Any, values: Values, recorder: Recorder, allocate: Allocate | None = None
    ) -> Container[str]:
        """Adds the results to `values`, and names those that the last stage made afresh."""
        fresh: Values = {}
        while entry is not None:
            executor, numbers = self.select(make, entry, values)
            step, entry = executor.linkage.host_step, executor.linkage.rest
            fresh = executor.run(values, numbers, recorder, allocate if entry is None and step is None else None)
            recorder.ran(executor, values, fresh)
            values.update(fresh)
            if step is not None:
                self._download(values, list(values))
                assert executor.executable.host_step
                with recorder.on_host(executor.executable.host_step.layers):
                    step(values, functools.partial(self.run, make, recorder=recorder))
                fresh = {}
        return fresh

    def select(self, make: Make, entry: StageStart, values: Values) -> tuple[Executor, Numbers]:
        stage = self._stages.get(entry) or self._stages.setdefault(entry, _Stage())
        needed: list[Any] = list(map(values.get, entry.needs))
        if len(needed) > MANY_VALUES and (found := stage.continued(needed, values)):
            return found
        try:
            key: tuple[Any, ...] = tuple(map(_SHAPE_AND_TYPE, needed))
        except AttributeError:
            key = tuple([_SHAPE_AND_TYPE(each) if hasattr(each, "dtype") else type(each) for each in needed])
        if found := stage.recent.get(key):
            stage.last = found
            return found
        types = [each[1] if type(each) is tuple else each for each in key]
        for executor, wanted in reversed(stage.executors.items()):
            if wanted == types and (numbers := self._match(executor, values)) is not None:
                break
        else:
            self._download(values, [name for name, each in values.items() if isinstance(each, DeviceArray)])
            executor = make(entry, values)
            numbers = executor.match(values)
            assert numbers is not None, "an executable must hold for the values that it was compiled at"
        stage.executors.pop(executor, None)
        stage.executors[executor] = types
        if len(stage.executors) > EXECUTABLES_KEPT or len(stage.recent) >= SHAPES_KEPT:
            stage.executors, stage.recent = dict(list(stage.executors.items())[-EXECUTABLES_KEPT:]), {}
        stage.last = None
        if not executor.reads:
            stage.last = stage.recent[key] = executor, numbers
        return executor, numbers

    def latest(self, entry: StageStart) -> tuple[Executor, Numbers] | None:
        """What was last selected by shapes and types alone."""
        return self._stages[entry].last if entry in self._stages else None

    def _match(self, executor: Executor, values: Values) -> Numbers | None:
        self._download(values, executor.reads)
        return executor.match(values)

    def _download(self, values: Values, names: Sequence[str]) -> None:
        """Tracing, guards and host steps know only arrays."""
        for name in names:
            if self._queue:
                values[name] = downloaded(self._queue, values[name])

    def executors(self, entry: StageStart | None = None) -> list[Executor]:
        """Those that are kept, for one stage or for all."""
        stages = [stage for each, stage in self._stages.items() if entry is None or each is entry]
        return [executor for stage in stages for executor in stage.executors]

    def loaded(self) -> list[tuple[Any, Executor, Any]]:
        """All that are kept, each with its stage's start and the types of the values that it needs."""
        return [(entry, *pair) for entry, stage in self._stages.items() for pair in stage.executors.items()]

    def clear(self) -> None:
        self._stages.clear()
