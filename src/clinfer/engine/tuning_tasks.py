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
from clinfer.tuning import Choice

CANDIDATES_OFFERED = 32
BUILT_TOGETHER = 15


class _Lenient(Recorder):
    """A recorder for test data, whose indices are made up."""

    reads_arena = True
    refuses_bad_indices = False


class _KernelTrial:
    """An executable of one kernel, bound to its test data."""

    def __init__(self, executor: InProcessExecutor | QueueExecutor, feeds: Mapping[str, Array], dims: Array) -> None:
        self._executor, self._feeds = executor, {**feeds, "dims": dims}
        self._outputs = [each for each in executor.executable.outputs.values() if isinstance(each, Operand)]
        self._numbers = executor.match(self._feeds) or ()
        executor.run(self._feeds, self._numbers, _Lenient())
        self.launches: Sequence[Launch] = executor.launches.of_stretch[0] if isinstance(executor, QueueExecutor) else []

    def reset(self) -> None:
        self._executor.fill(0xFF, self._outputs)

    def result(self) -> list[Array]:
        return [self._executor.read(each).ravel() for each in self._outputs]


class _ChainedTrial(_KernelTrial, _Lenient):
    """A trial that is timed as it would run in a model, by threads that are already awake."""

    def timed(self, dispatches: Sequence[Dispatch], dims: Mapping[str, int], times: Sequence[int]) -> None:
        self._time = times[1] - times[0]

    def time_ns(self) -> int:
        assert isinstance(self._executor, InProcessExecutor)
        self._executor.launch_again(_Lenient())
        self._executor.launch_again(self)
        return self._time

    times_kernels = True


def _label(node: Tensor, dims: Mapping[str, int]) -> str:
    def extents(tensor: Tensor) -> str:
        return "x".join(map(str, value_of(tensor.shape, dims)))

    return f"{node.op} {extents(node)}" + (f" by {extents(node.inputs[1])}" if node.op in ("conv", "matmul") else "")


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
        symbols = {each: each.text for each in map(parse, self._dims) if isinstance(each, Dim)}
        signature = Signature({}, {"dims": tuple(symbols)}, {}, (), symbols, {})

        self._resources = self._resources or self._shared.sibling()
        self._feeds = self._feeds or {name: self._activations(int(name), each) for name, each in inputs.items()}
        data = self._feeds, np.array(list(self._dims.values()), np.int64)
        whole = functools.partial(Executable, signature, tuple(assembly.buffers), inputs, outputs)
        rest = Linkage(assembly.weights), self._resources
        if isinstance(chain, WorkStealingChain) and chain.takes(code) and self._shared.chains:
            with suppress(BuildError, CheckFailed):  # The model will then launch its kernels singly too.
                source, kind = self._built_with_others(chain, choice, code)
                return _ChainedTrial(
                    InProcessExecutor(whole((Chain(source, (dispatch,), (kind,), chain.threads),)), *rest),
                    *data,
                )
        return _KernelTrial(QueueExecutor(whole((dispatch,)), *rest), *data)

    def _built_with_others(self, chain: WorkStealingChain, choice: Choice, code: KernelCode) -> tuple[str, int]:
        """Most of a compile on a CPU is the same for one kernel as for several, so the next candidates come along."""
        if choice not in self._built:
            # Few at first, since the budget may end the search soon.
            room = min(2 * max(len(self._built) - 1, 0), BUILT_TOGETHER)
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

    def _activations(self, number: int, operand: Operand) -> Array:
        random, shape = np.random.default_rng(number + 1), value_of(operand.shape, self._dims)
        values = random.random(shape, np.float32) - 0.25 if operand.dtype.kind == "f" else random.integers(0, 2, shape)
        return np.asarray(values, operand.dtype)

    def release(self) -> None:
        if self._resources:
            self._resources.release()
        self._resources, self._feeds, self._built = None, {}, {}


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
    kernels: Sequence[Fused], compiler: Compiler, resources: Resources, dims: Mapping[str, int]
) -> list[KernelTuning]:
    assert compiler.target
    keys = [tuning_key(each.computation, compiler.target) for each in kernels]
    examples = dict(zip(keys, kernels, strict=True))
    return [KernelTuning(examples[key], uses, compiler, resources, dims) for key, uses in Counter(keys).items()]
