"""A model's kernels as tasks for the tuner."""

import copy
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from clinfer.compiler.assembly import Assembly
from clinfer.compiler.compiler import Compiler
from clinfer.compiler.describe import Fused
from clinfer.compiler.scheduling import Scheduled, tuning_key, usable_schedule
from clinfer.errors import DeviceError
from clinfer.executable import Chain, Dispatch, Executable, Linkage, Operand, Signature
from clinfer.graph import Array, Tensor
from clinfer.graph.dims import Dim, parse, typical, value_of
from clinfer.graph.guards import Guards
from clinfer.kernels import KernelCode, Schedule, generate, template_for
from clinfer.kernels.chains import Link, PersistentKernel, WorkStealingChain
from clinfer.opencl import BuildError, Launch
from clinfer.opencl.quirks.quirk import CheckFailed
from clinfer.runtime.in_process import InProcessExecutor
from clinfer.runtime.queued import QueueExecutor
from clinfer.runtime.recording import Recorder
from clinfer.runtime.resources import Resources, build_options
from clinfer.tuning import Choice, Level

CANDIDATES_OFFERED = 32
BUILT_TOGETHER = 15
FLOPS_A_BYTE = 4
CONTENDERS, SHARE_FOR_EACH = 5, 0.005
"""A rapid search on a CPU tries at most so many schedules, and one for each such share of the model's time."""


class Lenient(Recorder):
    """A recorder for test data, whose indices are made up."""

    reads_arena = True
    refuses_bad_indices = False


class _KernelTrial:
    """An executable of one kernel, bound to its test data."""

    def __init__(self, executor: InProcessExecutor | QueueExecutor, feeds: Mapping[str, Array]) -> None:
        self._executor, self._feeds = executor, feeds
        self._outputs = [each for each in executor.executable.outputs.values() if isinstance(each, Operand)]
        self._numbers = executor.match(self._feeds) or ()
        executor.run(self._feeds, self._numbers, Lenient())
        self.launches: Sequence[Launch] = executor.launches.of_stretch[0] if isinstance(executor, QueueExecutor) else []

    def reset(self) -> None:
        self._executor.fill(0xFF, self._outputs)

    def result(self) -> list[Array]:
        return [self._executor.read(each).ravel() for each in self._outputs]


class _ChainedTrial(_KernelTrial, Lenient):
    """A trial that is timed as it would run in a model, by threads that are already awake."""

    def timed(self, dispatches: Sequence[Dispatch], dims: Mapping[str, int], times: Sequence[int]) -> None:
        self._time = times[1] - times[0]

    def time_ns(self) -> int:
        assert isinstance(self._executor, InProcessExecutor)
        self._executor.launch_again(Lenient())
        self._executor.launch_again(self)
        return self._time

    times_kernels = True


def _label(node: Tensor, dims: Mapping[str, int]) -> str:
    def extents(tensor: Tensor) -> str:
        return "x".join(map(str, value_of(tensor.shape, dims)))

    return f"{node.op} {extents(node)}" + (f" by {extents(node.inputs[1])}" if node.op in ("conv", "matmul") else "")


def signature_of(dims: Mapping[str, int]) -> Signature:
    """A trial reads its free dimensions from an input of their own."""
    symbols = {each: each.text for each in map(parse, dims) if isinstance(each, Dim)}
    return Signature({}, {"dims": tuple(symbols)}, {}, (), symbols, {})


def made_up(inputs: Mapping[str, Operand], dims: Mapping[str, int]) -> dict[str, Array]:
    """Seeded activations for inputs that are named by numbers, and the free dimensions."""
    feeds = {"dims": np.array(list(dims.values()), np.int64)}
    for name, operand in inputs.items():
        random, shape = np.random.default_rng(int(name) + 1), value_of(operand.shape, dims)
        values = random.random(shape, np.float32) - 0.25 if operand.dtype.kind == "f" else random.integers(0, 2, shape)
        feeds[name] = np.asarray(values, operand.dtype)
    return feeds


def _with_own_outputs(work: Fused) -> Fused:
    """A kernel may read one part of a tensor and write another, but a trial overwrites all of its outputs."""
    own = {copy.copy(each): work.stored_as[each] for each in work.outputs}
    return dataclasses.replace(work, outputs=tuple(own), stored_as={**work.stored_as, **own})


class KernelTuning:
    """A task that runs one kernel at one shape, on its real weights and seeded random activations."""

    def __init__(
        self, work: Fused, uses: int, compiler: Compiler, resources: Resources, dims: Mapping[str, int]
    ) -> None:
        assert compiler.target
        self._work, self._target, self._chain, self._dims = work, compiler.target, compiler.chain, dims
        self._template, self._shared = template_for(work.computation, self._target), resources
        self._resources: Resources | None = None
        self._upcoming: list[Choice] = []
        self._shortlist: list[Choice] | None = None
        self._built: dict[Choice, tuple[str, int]] = {}
        self._feeds: dict[str, Array] = {}
        self.key, self.uses = tuning_key(work.computation, self._target), uses
        self.label = _label(work.group.anchor, dims)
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

    @property
    def rough_cost(self) -> int:
        """Of all its uses on a CPU, which moves a byte in the time of some FLOPs."""
        return self.uses * (typical(self._work.flops) + FLOPS_A_BYTE * typical(self._work.traffic))

    def try_only_contenders(self, most: int) -> None:
        """Leaves out the schedules that are estimated to be clearly slower than the default."""
        computation, target, default = self._work.computation, self._target, self._schedule(self.default)
        others = (x for x in dict.fromkeys(default.contenders(computation, target)) if x != default)
        fitting = (self._choice(each) for each in others if each.fits(computation, target))
        self._shortlist = self._upcoming = list(itertools.islice(fitting, most))

    def candidates(self, best: Choice) -> Sequence[Choice]:
        if self._shortlist is not None:
            return self._shortlist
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
        return isinstance(self._chain, PersistentKernel) and self._chain.takes(
            default, code, typical(self._work.flops), 0
        )

    def prepare(self, choice: Choice) -> _KernelTrial:
        schedule, chain = self._schedule(choice), self._chain
        code = generate(self._work.computation, schedule, self._target)
        assembly = Assembly(self._target.max_allocation)
        dispatch = assembly.dispatch(_with_own_outputs(self._work), Scheduled(schedule, code, False))
        operands = dict(zip(map(str, itertools.count()), dispatch.operands, strict=False))
        inputs = {name: operands[name] for name, x in zip(operands, self._work.inputs, strict=False) if not x.constant}
        outputs = dict(list(operands.items())[len(self._work.inputs) :])

        self._resources = self._resources or self._shared.sibling()
        self._feeds = self._feeds or made_up(inputs, self._dims)
        whole = functools.partial(Executable, signature_of(self._dims), tuple(assembly.buffers), inputs, outputs)
        rest = Linkage(assembly.weights), self._resources
        if isinstance(chain, WorkStealingChain) and chain.takes(code) and self._shared.chains:
            with suppress(BuildError, CheckFailed):  # The model will then launch its kernels singly too.
                source, kind = self._built_with_others(chain, choice, code)
                commands = (Chain(source, (dispatch,), (kind,), chain.threads),)
                return _ChainedTrial(InProcessExecutor(whole(commands), *rest), self._feeds)
        return _KernelTrial(QueueExecutor(whole((dispatch,)), *rest), self._feeds)

    def _built_with_others(self, chain: WorkStealingChain, choice: Choice, code: KernelCode) -> tuple[str, int]:
        """Most of a compile on a CPU is the same for one kernel as for several, so the next candidates come along."""
        if choice not in self._built:
            # Few at first, since the budget may end the search soon.
            room = len(self._shortlist or ()) or min(2 * max(len(self._built) - 1, 0), BUILT_TOGETHER)
            others = [each for each in self._upcoming if each != choice and each not in self._built][:room]
            codes = [code, *(generate(self._work.computation, self._schedule(each), self._target) for each in others)]
            try:
                built = self._build(chain, codes)
            except BuildError:
                others, built = [], self._build(chain, [code])
            self._built |= zip([choice, *others], built, strict=True)
        return self._built[choice]

    def _build(self, chain: WorkStealingChain, codes: list[KernelCode]) -> list[tuple[str, int]]:
        source, kinds = chain.program([Link(each, 1, (False,) * len(each.operands)) for each in codes])
        self._shared.context.program(source, build_options(self._shared.context.device))
        return [(source, kind) for kind in kinds]

    def release(self) -> None:
        if self._resources:
            self._resources.release()
        self._resources, self._feeds = None, {}


def at_typical_shape(guards: Guards) -> Guards:
    """Guards for trials. A result holds for a size class, so it is measured at the class's typical shape."""
    trial, values = guards.scratch(), {text: typical(parse(text)) for text in guards.values}
    with suppress(ZeroDivisionError):
        values |= {atom.text: value_of(size, values) for atom, size in guards.replacements.items() if not atom.quotient}
        holds = (guard.holds(values) for guard in guards.recorded())
        if min(values.values(), default=1) >= 1 and all(holds):
            trial.values = values
    return trial


def tasks_for(
    kernels: Sequence[Fused], compiler: Compiler, resources: Resources, dims: Mapping[str, int], level: Level
) -> list[KernelTuning]:
    assert compiler.target
    keys = [tuning_key(each.computation, compiler.target) for each in kernels]
    examples = dict(zip(keys, kernels, strict=True))
    tasks = [KernelTuning(examples[key], uses, compiler, resources, dims) for key, uses in Counter(keys).items()]
    if level == "rapid" and compiler.target.cpu:
        unit = SHARE_FOR_EACH * sum(each.rough_cost for each in tasks) or 1
        for each in tasks:
            each.try_only_contenders(min(int(each.rough_cost / unit), CONTENDERS))
    return tasks
