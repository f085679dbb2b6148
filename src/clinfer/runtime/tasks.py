"""A model's kernels as tasks for the tuner."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from clinfer.errors import DeviceError
from clinfer.graph import Array, Tensor
from clinfer.kernels import KernelCode, Schedule, Target, generate, template_for
from clinfer.kernels.chains import Resident, Step
from clinfer.opencl import Buffer, BuildError, Context, Launch, Program
from clinfer.opencl.quirks.quirk import CheckFailed
from clinfer.runtime.binding import Place, bind, build_options
from clinfer.runtime.crew import Bundle, Crew, Job
from clinfer.runtime.describe import Work
from clinfer.runtime.scheduling import tuning_key, usable_schedule
from clinfer.runtime.weights import Weights
from clinfer.tuning import Choice

CANDIDATES_OFFERED = 32
BUILT_TOGETHER = 15


@dataclass
class _Trial:
    context: Context
    launches: Sequence[Launch]
    outputs: list[tuple[Buffer, str]]
    weights: Sequence[object]

    def reset(self) -> None:
        for buffer, _ in self.outputs:
            self.context.queue.fill(buffer, 0xFF)
        self.context.queue.wait()

    def result(self) -> list[Array]:
        arrays = [np.empty(buffer.nbytes // np.dtype(dtype).itemsize, dtype) for buffer, dtype in self.outputs]
        for (buffer, _), array in zip(self.outputs, arrays, strict=True):
            self.context.queue.read(buffer, array)
        return arrays


@dataclass
class _CrewTrial(_Trial):
    """Timed as it would run in a model, by threads that are already awake."""

    job: Job

    def time_ns(self) -> int:
        self.job.run()
        start, end = self.job.timed()[1]
        return end - start


def _label(node: Tensor) -> str:
    def extents(tensor: Tensor) -> str:
        return "x".join(map(str, tensor.shape))

    return f"{node.op} {extents(node)}" + (f" by {extents(node.inputs[1])}" if node.op in ("conv", "matmul") else "")


class WorkTask:
    """Runs one kernel on its real weights and seeded random activations."""

    def __init__(
        self, work: Work, uses: int, context: Context, target: Target, chain: Resident | None, crew: Crew | None
    ) -> None:
        self._work, self._context, self._target, self._chain = work, context, target, chain
        self._crew = crew
        self._template = template_for(work.computation, target)
        self._weights = Weights(context)
        self._upcoming: list[Choice] = []
        self._built: dict[Choice, tuple[Program, Bundle]] = {}
        self._data: dict[object, Buffer] = {}
        self.key, self.uses = tuning_key(work.computation, target), uses
        self.label = _label(work.group.anchor)
        self.tolerance = (
            2e-3
            if any(stored == "float16" for _, stored in work.computation.outputs) or "float16" in self.key
            else 1e-4
        )

    @property
    def default(self) -> Choice:
        return self._choice(self._template.default(self._work.computation, self._target))

    def _choice(self, schedule: Schedule) -> Choice:
        return Choice((schedule.items, 1, 1), str(schedule))

    def accepts(self, choice: Choice) -> bool:
        return usable_schedule(choice.schedule, self._work.computation, self._target) is not None

    def _schedule(self, choice: Choice) -> Schedule:
        schedule = usable_schedule(choice.schedule, self._work.computation, self._target)
        if schedule is None:
            raise DeviceError(f"the schedule {choice.schedule!r} does not fit {self.label}")
        return schedule

    def candidates(self, best: Choice) -> Sequence[Choice]:
        computation, target = self._work.computation, self._target
        others = dict.fromkeys(self._schedule(best).alternatives(computation, target))
        fitting = (each for each in others if each.fits(computation, target) and self._suits_chain(each))
        offered = [self._choice(each) for each in itertools.islice(fitting, CANDIDATES_OFFERED)]
        self._upcoming = list(dict.fromkeys([*offered, *self._upcoming]))
        return offered

    def _suits_chain(self, schedule: Schedule) -> bool:
        """What is a little faster alone can lose by breaking a chain."""
        return schedule.is_light or not self._chained

    @functools.cached_property
    def _chained(self) -> bool:
        default = self._schedule(self.default)
        code = generate(self._work.computation, default, self._target)
        return self._chain is not None and self._chain.takes(default, code, self._work.flops, 0)

    def prepare(self, choice: Choice) -> _Trial:
        computation, context = self._work.computation, self._context
        code = generate(computation, self._schedule(choice), self._target)
        weights = self._weights.of(self._work, code)
        inputs = [
            Place(buffer)
            if buffer
            else Place(self._activations(number, computation.steps[number].attr("stored"), tensor.size), 0)
            for buffer, number, tensor in zip(weights, computation.buffers, self._work.inputs, strict=True)
        ]
        outputs = [
            (self._activations(number, stored, tensor.size), stored)
            for (number, stored), tensor in zip(computation.outputs, self._work.group.outputs, strict=True)
        ]
        if self._crew and self._crew.chain.takes(code):
            memory = [*(each.memory for each in inputs), *(buffer for buffer, _ in outputs)]
            step = Step(code, 1, [self._crew.address(each) for each in memory])
            with suppress(BuildError, CheckFailed):  # The plan will then launch its kernels singly too.
                job = Job(self._crew, *self._built_with_others(self._crew, choice, code), [step])
                return _CrewTrial(context, [], outputs, memory, job)
        program = context.program(code.source, build_options(context.device))
        fault = self._activations(-1, "int32", 1)
        launch = bind(context.device, program, code, inputs + [Place(buffer, 0) for buffer, _ in outputs], fault, 1)
        return _Trial(context, [launch], outputs, weights)

    def _built_with_others(self, crew: Crew, choice: Choice, code: KernelCode) -> tuple[Program, Bundle]:
        """Most of a compile on a CPU is the same for one kernel as for several, so the next candidates come along."""
        if choice not in self._built:
            # Few at first, since the budget may end the search soon.
            room = min(2 * max(len(self._built) - 1, 0), BUILT_TOGETHER)
            others = [each for each in self._upcoming if each != choice and each not in self._built][:room]
            codes = [code, *(generate(self._work.computation, self._schedule(each), self._target) for each in others)]
            try:
                built = self._build(crew, codes)
            except BuildError:
                others, built = [], self._build(crew, [code])
            self._built |= dict.fromkeys([choice, *others], built)
        return self._built[choice]

    def _build(self, crew: Crew, codes: list[KernelCode]) -> tuple[Program, Bundle]:
        bundle = Bundle(codes, crew.chain.source(codes))
        return self._context.program(bundle.source, build_options(self._context.device)), bundle

    def _activations(self, number: int, dtype: str, size: int) -> Buffer:
        if number not in self._data:
            random = np.random.default_rng(number + 1)
            values = (
                random.random(size, np.float32) - 0.25 if np.dtype(dtype).kind == "f" else random.integers(0, 2, size)
            )
            self._data[number] = self._context.upload(values.astype(dtype))
        return self._data[number]

    def release(self) -> None:
        self._weights.release()
        self._weights, self._data, self._built = Weights(self._context), {}, {}


def tasks_for(
    work: Sequence[Work], context: Context, target: Target, chain: Resident | None, crew: Crew | None
) -> list[WorkTask]:
    keys = [tuning_key(each.computation, target) for each in work]
    examples = dict(zip(keys, work, strict=True))
    return [WorkTask(examples[key], uses, context, target, chain, crew) for key, uses in Counter(keys).items()]
