"""An executable's scratch memory, laid out for a capacity that doubles."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from clinfer.errors import DeviceError
from clinfer.executable import Cache, Scratch, Storage
from clinfer.executable.memory_plan import MemoryPlan, plan_scratch
from clinfer.graph.dims import Dim
from clinfer.opencl import Buffer
from clinfer.runtime.caches import room_in_buffers
from clinfer.runtime.inbox import Inbox, with_inbox
from clinfer.runtime.resources import Resources


class Arena:
    """One executable's view of the scratch memory and the caches.

    The first shape gets just what it needs. A later one moves the tensors only if it outgrows some tensor's room.
    """

    def __init__(self, buffers: Sequence[Storage], resources: Resources, imaged: bool = False) -> None:
        """If `imaged`, an image can lie over all that is used of each buffer."""
        self._buffers, self._resources = buffers, resources
        self._unit, self._limit = room_in_buffers(resources.context.device, imaged)
        self.formulas: list[int] = list(
            {each.nbytes: None for each in buffers if isinstance(each, Scratch) and isinstance(each.nbytes, Dim)}
        )
        self._capacity: list[int] = []
        self.plan: MemoryPlan[int] | None = None
        self.inbox = Inbox()
        self._uploaded: dict[int, int] = {}
        self._table_bytes = 0
        self.scratch: list[Buffer] = []
        self.memory: list[Buffer] = []
        """The scratch buffers, then the caches. If anything has moved, it is a new list."""
        self._caches: list[Buffer] = []
        numbers = [number for number, each in enumerate(buffers) if isinstance(each, Cache)]
        self._from_end = {number: at - len(numbers) for at, number in enumerate(numbers)}

    def gather(self, inputs: Iterable[int], table_bytes: int) -> None:
        """Asks for an inbox for these buffers and a table, before the first shape."""
        scratch = ((number, self._buffers[number]) for number in inputs)
        self._uploaded = {number: each.nbytes for number, each in scratch if isinstance(each, Scratch)}
        self._table_bytes = table_bytes

    @property
    def is_lost(self) -> bool:
        """Whether another executable has outgrown the memory that they share."""
        for buffer in self.scratch:  # noqa: SIM110 - a generator is slow, and this is on every run.
            if buffer.released:
                return True
        return False

    def fit(self, needed: list[int], value_of: Callable[[int], int]) -> None:
        """Makes room for a shape, at which the `formulas` are what is `needed`."""
        old = self._capacity
        if self.plan and all(map(int.__le__, needed, old)):
            if self.is_lost:
                scratch = self._allocate(self.plan)
                self.scratch, self.memory = scratch, scratch + self._caches  # At once, should Ctrl-C come between.
            return
        limit = self._limit
        for each in self._buffers:
            if isinstance(each, Scratch) and (nbytes := value_of(each.nbytes)) > limit:
                raise DeviceError(
                    f"{each.owner} of shape {tuple(map(value_of, each.shape))} needs {nbytes:,} bytes, "
                    f"and the device allows {limit:,} in one buffer: use a smaller batch"
                )
        if self.plan:
            # Those that are over half full double too, or each would soon move them all again.
            pairs = zip(needed, old, strict=True)
            with suppress(DeviceError):  # There may yet be room for just what is needed.
                self._lay_out([min(max(now, 2 * had), limit) if 2 * now > had else had for now, had in pairs], limit)
                return
        self._lay_out(needed, limit)

    def _lay_out(self, capacity: list[int], limit: int) -> None:
        resources, room = self._resources, dict(zip(self.formulas, capacity, strict=True))
        self.plan, self.scratch, self.memory = None, [], []
        plan = plan_scratch(self._buffers, lambda nbytes: room.get(nbytes, nbytes), resources.reuse_tensors, limit)
        inputs = {number: room.get(nbytes, nbytes) for number, nbytes in self._uploaded.items()}
        plan, self.inbox = with_inbox(plan, inputs, self._table_bytes)
        self.scratch, self._capacity = self._allocate(plan), capacity
        self.plan, self.memory = plan, self.scratch + self._caches

    def _allocate(self, plan: MemoryPlan[int]) -> list[Buffer]:
        return self._resources.scratch([nbytes + -nbytes % self._unit for nbytes in plan.buffers])

    def attach(self, caches: list[Buffer]) -> None:
        """Takes the buffer of each cache, in order."""
        if caches != self._caches:
            self._caches, self.memory = caches, self.scratch + caches

    def locate(self, buffer: int) -> tuple[int, int]:
        """Which of `memory` holds one of the executable's buffers, and at what offset."""
        assert self.plan
        return (self._from_end[buffer], 0) if buffer in self._from_end else self.plan.locate(buffer)
