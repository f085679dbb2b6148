"""A queue that records when each command ran."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from clinfer.errors import DeviceError, InputError
from clinfer.opencl.driver import Handle, OpenCLError, calls
from clinfer.opencl.memory import Buffer, Image
from clinfer.opencl.program import Kernel, Launch
from clinfer.opencl.queue import Event, Queue, failure_among
from clinfer.opencl.resource import Resource

RecordKind = Literal["kernel", "write", "read", "copy"]


@dataclass(frozen=True)
class Record:
    """One command, or `count` repeats of a launch, on the device's clock."""

    label: str
    kind: RecordKind
    start_ns: int
    end_ns: int
    count: int = 1

    @property
    def duration_ns(self) -> float:
        """The time of one of the repeats."""
        return (self.end_ns - self.start_ns) / self.count


class ProfilingQueue(Queue):
    """A queue that records launches and transfers until `reset`. It is not ordered against the context's other."""

    def __init__(self, handle: Handle, owner: Resource) -> None:
        super().__init__(handle, owner)
        self._pending: list[tuple[str, RecordKind, Event, Event, int]] = []
        self._records: list[Record] = []

    @property
    def records(self) -> list[Record]:
        """Everything since the last `reset`, in order. Waits for it."""
        self.wait()
        self._records += [
            Record(label, kind, first.start_ns, last.end_ns, count) for label, kind, first, last, count in self._pending
        ]
        self._pending.clear()
        return list(self._records)

    @property
    def queue_ms(self) -> float:
        """From the first record's start to the last one's end."""
        records = self.records
        return (records[-1].end_ns - records[0].start_ns) / 1e6 if records else 0.0

    @property
    def kernel_ms(self) -> float:
        """The sum of the kernels' times, a repeated launch counting once."""
        return sum(record.duration_ns for record in self.records if record.kind == "kernel") / 1e6

    def reset(self) -> None:
        """Wait, and forget all records."""
        self.wait()
        self._pending.clear()
        self._records.clear()

    def dispatch(
        self,
        kernel: Kernel,
        groups: tuple[int, ...],
        group_size: tuple[int, ...],
        *,
        event: bool = False,
        label: str | None = None,
    ) -> Event | None:
        enqueued = self._enqueue(Launch(kernel, groups, group_size))
        self._record(kernel.name if label is None else label, "kernel", enqueued)
        return enqueued if event else None

    def dispatch_repeatedly(
        self,
        kernel: Kernel,
        groups: tuple[int, ...],
        group_size: tuple[int, ...],
        count: int,
        *,
        flush_every: int = 0,
        label: str | None = None,
    ) -> None:
        """Launch `count` times, as one record whose duration is the mean."""
        if count < 1:
            raise InputError(f"a kernel is dispatched at least once, not {count} times")
        launch = Launch(kernel, groups, group_size)
        first = last = self._enqueue(launch)
        for enqueued in range(1, count):
            if flush_every and enqueued % flush_every == 0:
                self.flush()
            last = self._enqueue(launch)
        self.flush()
        self._pending.append((kernel.name if label is None else label, "kernel", first, last, count))

    def run(
        self, launches: Iterable[Launch], flush_every: int = 0, check_each: bool = True, *, labels: Iterable[str] = ()
    ) -> None:
        """Record each launch under its label, or its kernel's name when the labels run out. Each is checked."""
        names = iter(labels)
        for count, launch in enumerate(launches, 1):
            self._record(next(names, launch.kernel.name), "kernel", self._enqueue(launch))
            if flush_every and count % flush_every == 0:
                self.flush()

    def write(
        self, target: Buffer | Image, array: NDArray[Any], *, offset: int = 0, blocking: bool = True, label: str = ""
    ) -> Event:
        return self._record(label, "write", super().write(target, array, offset=offset, blocking=blocking))

    def read(
        self, source: Buffer | Image, out: NDArray[Any], *, offset: int = 0, blocking: bool = True, label: str = ""
    ) -> Event:
        return self._record(label, "read", super().read(source, out, offset=offset, blocking=blocking))

    def copy(
        self,
        source: Buffer,
        target: Buffer,
        nbytes: int,
        *,
        source_offset: int = 0,
        target_offset: int = 0,
        label: str = "",
    ) -> Event:
        copied = super().copy(source, target, nbytes, source_offset=source_offset, target_offset=target_offset)
        return self._record(label, "copy", copied)

    def time_ns(self, launches: Sequence[Launch]) -> int:
        """Run launches once, unrecorded, and give the time from the first one's start to the last one's end."""
        commands: list[Handle] = []
        self._launch(launches, commands)
        self.wait()  # Mali leaks events that nobody waited for.
        with calls:
            # The queue does not remember this failure: one of a tuner's candidates must not take the others with it.
            if failure := failure_among(commands):
                raise failure
        return Event(commands[-1]).end_ns - Event(commands[0]).start_ns if commands else 0

    def best_group_size(
        self, kernel: Kernel, items: tuple[int, ...], group_sizes: Iterable[tuple[int, ...]], *, samples: int = 5
    ) -> tuple[int, ...]:
        """The fastest of `group_sizes` for covering `items`, rounded up to whole groups. Refused sizes are skipped."""
        times: dict[tuple[int, ...], float] = {}
        refusal = "none was given"
        for size in group_sizes:
            if len(size) != len(items) or min(size) < 1:
                raise InputError(f"{size} is no work-group size for {items} items")
            launch = Launch(kernel, tuple(-(-count // step) for count, step in zip(items, size, strict=True)), size)
            try:
                self.time_ns([launch])  # PoCL compiles at the first launch.
                measured = sorted(time for _ in range(samples) if (time := self.time_ns([launch])) > 0)
            except OpenCLError as error:
                refusal = str(error)
                continue
            # The median, since some drivers now and then report an absurdly short time.
            times[size] = measured[len(measured) // 2] if measured else math.inf
        if not times:
            raise DeviceError(f"no work-group size suits kernel {kernel.name!r}: {refusal}")
        return min(times, key=times.__getitem__)

    def release(self) -> None:
        self._pending.clear()
        super().release()

    def _record(self, label: str, kind: RecordKind, event: Event) -> Event:
        self._pending.append((label, kind, event, event, 1))
        return event
