"""Tries tuned schedules on all of a model's kernels together, on a CPU.

A kernel that is timed alone finds its weights in the cache, and its input where it last left it.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clinfer.compiler.assembly import Assembly
from clinfer.compiler.chaining import chained_on_cpu
from clinfer.compiler.describe import Fused
from clinfer.compiler.scheduling import StoredSchedule, schedule_all
from clinfer.engine.tuning_tasks import Lenient, made_up, signature_of
from clinfer.executable import Executable, Linkage, Operand, Scratch
from clinfer.graph import Array
from clinfer.kernels.chains import WorkStealingChain
from clinfer.runtime.loading import load
from clinfer.runtime.resources import Resources
from clinfer.tuning.levels import Sampling
from clinfer.tuning.measure import Bench

SAMPLING = Sampling(5, 101, 1.5)
WORTHWHILE = 0.99
"""Tuned schedules are kept only below this share of the model's time, twice."""


class Comparison(NamedTuple):
    """A run's time in ms without the tuned schedules and with them, and whether they are kept."""

    before: float
    after: float
    is_gain: bool


class _ModelTrial:
    """The kernels in their order, each once, on made-up inputs."""

    launches = ()

    def __init__(
        self,
        kernels: Sequence[Fused],
        stored: StoredSchedule,
        chain: WorkStealingChain,
        resources: Resources,
        dims: Mapping[str, int],
    ) -> None:
        assembly, inputs, written = Assembly(chain.target.max_allocation), dict[int, Operand](), set[int]()
        dispatches = assembly.in_a_row(zip(kernels, schedule_all(kernels, chain.target, stored), strict=True))
        for kernel, dispatch in zip(kernels, dispatches, strict=True):
            read, results = dispatch.operands[: len(kernel.inputs)], dispatch.operands[len(kernel.inputs) :]
            for each in read:
                if isinstance(storage := assembly.buffers[each.buffer], Scratch) and each.buffer not in written:
                    inputs[each.buffer], assembly.buffers[each.buffer] = each, storage._replace(first=0)
            written |= {each.buffer for each in results}
        commands, named = chained_on_cpu(dispatches, assembly.scheduled, chain), {str(n): x for n, x in inputs.items()}
        executable = Executable(signature_of(dims), tuple(assembly.buffers), named, {}, commands)
        self._executor, self._feeds = load(executable, Linkage(assembly.weights), resources), made_up(named, dims)
        self._numbers = self._executor.match(self._feeds) or ()

    def time_ns(self) -> int:
        """Of a second run, since the first finds the caches full of the other trial."""
        for _ in range(2):
            start = time.perf_counter_ns()
            self._executor.run(self._feeds, self._numbers, Lenient())
        return time.perf_counter_ns() - start

    def reset(self) -> None:
        """The kernels' results were checked singly."""

    def result(self) -> list[Array]:
        return []


def compare_whole(
    kernels: Sequence[Fused],
    schedules: tuple[StoredSchedule, StoredSchedule],
    chain: WorkStealingChain,
    shared: Resources,
    dims: Mapping[str, int],
) -> Comparison:
    resources, bench = shared.sibling(), Bench(shared.context)
    try:
        trials = [_ModelTrial(kernels, each, chain, resources, dims) for each in schedules]
        rounds = [bench.compare(trials, SAMPLING) for _ in range(2)]
    finally:
        resources.release()
    before, after = (sum(each) / 2e6 for each in zip(*rounds, strict=True))
    return Comparison(before, after, all(tuned < WORTHWHILE * plain for plain, tuned in rounds))
