"""What the executables of one session share on its device."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np

from clinfer.executable import Executable, Linkage
from clinfer.executable.tables import COUNTER_WORDS
from clinfer.opencl import Buffer, Context, Device, Image, Program
from clinfer.opencl.quirks.gpu_instructions import NEEDS_OPENCL_C_3
from clinfer.progress import Progress, silent
from clinfer.runtime.addresses import Addresses
from clinfer.runtime.state import State
from clinfer.runtime.transfers import Transfers
from clinfer.runtime.weights import DeviceWeights
from clinfer.runtime.workers import WorkerPool

if TYPE_CHECKING:
    from clinfer.runtime.replay import Replay


def build_options(device: Device, source: str = "") -> str:
    """GPUs divide approximately unless told otherwise, which would move values across rounding steps."""
    options = ["-cl-fp32-correctly-rounded-divide-sqrt"] * device.correctly_rounded_division
    return " ".join(options + ["-cl-std=CL3.0"] * (NEEDS_OPENCL_C_3 in source))


class Resources:
    """Weights, scratch memory, state, the fault flag and the means of transfer. Executables take turns with them."""

    def __init__(
        self,
        context: Context,
        share_scratch: bool = True,
        reuse_tensors: bool = True,
        flush_period: int = 0,
        progress: Progress = silent,
    ) -> None:
        self.context, self.reuse_tensors, self.flush_period = context, reuse_tensors, flush_period
        self.check_each_launch = True
        self.transfers = Transfers(context)
        self.state = State(context)
        self.fault = context.upload(np.zeros(1, np.int32))
        self.fault_may_be_set = False
        self.fixed_addresses = False
        """Whether a chain that runs again may be launched without its buffers."""
        self.addresses = Addresses()
        self.gathers_uploads = False
        """Whether arenas have an inbox. An executable's launches then hold only until another one runs."""
        self.table_in_inbox: object = None
        """What the last run left there."""
        self.chains = True
        """False once a chain has failed or stalled: its links are then launched singly."""
        self.replays = False
        """Whether launches may be replayed from command buffers."""
        self._allocate = context.buffer
        self.binaries: Callable[[str], bytes] | None = None
        """Gives the binary of a source, where a compiled file holds it."""
        self._share_scratch, self._progress = share_scratch, progress
        self._scratch: dict[int, Buffer] = {}
        self._weights = DeviceWeights(context)
        self._lent: WeakSet[Buffer] = WeakSet()
        self._workers: WorkerPool | None = None
        self._parent: Resources | None = None

    @property
    def workers(self) -> WorkerPool:
        if self._parent:
            return self._parent.workers
        self._workers = self._workers or WorkerPool(self.context)
        return self._workers

    def check_last_launch_only(self) -> None:
        """For a driver on which a failure lasts. Called before any run."""
        self.check_each_launch, self.transfers = False, Transfers(self.context, False)

    def map_transfers(self) -> None:
        """For a GPU that shares the host's memory. Called before any run."""
        self._allocate, self.transfers.maps = self.context._mappable, True

    def replay(self) -> "Replay | None":
        """For one executable."""
        if not self.replays:
            return None
        from clinfer.runtime.replay import Replay

        return Replay(self.context.queue)

    def sibling(self) -> "Resources":
        """Memory of its own on the same device, for trying kernels out. The worker threads stay these."""
        sibling = Resources(self.context)
        sibling._parent = self
        return sibling

    def build(self, sources: Sequence[str]) -> list[Program]:
        options, built = (
            {source: build_options(self.context.device, source) for source in sources},
            dict[str, Program](),
        )
        for each in dict.fromkeys(options.values()):
            alike = [source for source in options if options[source] == each]
            built |= dict(zip(alike, self._programs(alike, each), strict=True))
        return [built[source] for source in sources]

    def _programs(self, sources: Sequence[str], options: str) -> list[Program]:
        if self.binaries:
            return self.context._programs(sources, options, self._progress, self.binaries)
        return self.context.programs(sources, options, progress=self._progress)

    def load(
        self, sources: Sequence[str], executable: Executable, linkage: Linkage
    ) -> tuple[list[Program], dict[int, Buffer | Image]]:
        """The programs, and the weights by their buffers' numbers, which are uploaded meanwhile."""
        with self._weights.uploading(executable, linkage) as weights:
            return self.build(sources), weights

    @property
    def weight_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._weights.resident.values())

    def buffer(self, nbytes: int) -> Buffer:
        """For one executable. It goes when that does, or with the rest."""
        buffer = self._allocate(nbytes)
        self._lent.add(buffer)
        return buffer

    def counter(self) -> Buffer:
        """For one persistent kernel: its barrier, and the addresses of its buffers."""
        buffer = self.context.upload(np.zeros(COUNTER_WORDS, np.uint64))
        self._lent.add(buffer)
        return buffer

    def scratch(self, sizes: Sequence[int]) -> list[Buffer]:
        """Buffers of at least these sizes. One that is outgrown is released, and executables then bind again."""
        if not self._share_scratch:
            return [self.buffer(nbytes) for nbytes in sizes]
        for number, nbytes in enumerate(sizes):
            held = self._scratch.get(number)
            if held is not None and held.nbytes < nbytes:
                held.release()
            if held is None or held.released:
                self._scratch[number] = self._allocate(nbytes)
        return [self._scratch[number] for number in range(len(sizes))]

    def release(self) -> None:
        if self._workers:
            self._workers.release()
        self.transfers.release()
        self.state.release()
        weights = self._weights.resident.values()
        for memory in (self.fault, *self._scratch.values(), *weights, *self._lent):
            memory.release()
