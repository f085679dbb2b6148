"""Watches a run, to make a profile of it. The plain recorder watches nothing and costs nothing."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from clinfer.backends.fusion import Group
from clinfer.graph import Layer
from clinfer.opencl import Context, Queue, Record
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.profile import KernelTime, Profile, Span
from clinfer.runtime.scheduling import Scheduled


class Recorder:
    times_kernels = False

    def queue(self, context: Context) -> Queue:
        return context.queue

    def launched(self, blueprint: Blueprint, scheduled: Mapping[Group, Scheduled], groups: Sequence[Group]) -> None:
        pass

    def on_host(self, layers: Iterable[Layer]) -> AbstractContextManager[None]:
        return nullcontext()


class ProfileRecorder(Recorder):
    times_kernels = True

    def __init__(self, context: Context | None) -> None:
        # A profiling queue of its own, as other sessions or the application may be using the context's.
        self._context = context and Context.borrow(queue=context.queue.handle, cache=None)
        self._launched: list[tuple[Blueprint, Group, Scheduled]] = []
        self._on_host: list[tuple[int, tuple[str, ...], float]] = []
        if self._context:
            self._context.wait()
            self._context.profiling_queue()
        self._start = time.perf_counter()

    def queue(self, context: Context) -> Queue:
        return (self._context or context).profiling_queue()

    def launched(self, blueprint: Blueprint, scheduled: Mapping[Group, Scheduled], groups: Sequence[Group]) -> None:
        self._launched += [(blueprint, group, scheduled[group]) for group in groups]

    def _records(self) -> list[Record]:
        return self._context.profiling_queue().records if self._context else []

    @contextmanager
    def on_host(self, layers: Iterable[Layer]) -> Iterator[None]:
        before, start, inner = len(self._records()), time.perf_counter(), len(self._on_host)
        yield
        # A loop's body may have run on the device, or as host layers of its own, and is counted there.
        counted = sum(record.duration_ns for record in self._records()[before:]) / 1e6
        counted += sum(ms for _, _, ms in self._on_host[inner:])
        names = tuple(dict.fromkeys(layer.name for layer in layers))
        self._on_host.append((before, names, max((time.perf_counter() - start) * 1e3 - counted, 0.0)))

    def profile(self) -> Profile:
        total_ms, records = (time.perf_counter() - self._start) * 1e3, self._records()
        origin = records[0].start_ns if records else 0
        launched, kernels, spans = iter(self._launched), [], []
        for record in records:
            start_ms, ms = (record.start_ns - origin) / 1e6, record.duration_ns / 1e6
            if record.kind == "kernel":
                kernels.append(_kernel_time(*next(launched), start_ms, ms))
            else:
                spans.append(Span("download" if record.kind == "read" else "upload", (), start_ms, ms))
        # The host's clock is not the device's, so host work is placed after the command that it waited for.
        cursor = 0.0
        for before, names, ms in self._on_host:
            cursor = max(cursor, (records[before - 1].end_ns - origin) / 1e6 if before else 0.0)
            spans.append(Span("host", names, cursor, ms))
            cursor += ms
        if self._context:
            self._context.close()
        device = self._context.device.name if self._context else "host"
        return Profile(device, tuple(kernels), tuple(sorted(spans, key=lambda span: span.start_ms)), total_ms)


def _kernel_time(blueprint: Blueprint, group: Group, scheduled: Scheduled, start_ms: float, ms: float) -> KernelTime:
    work, layers = blueprint.work[group], group.layers
    operator = "Attention" if group.anchor.op == "attention" else layers[0].operator if layers else group.anchor.op
    return KernelTime(
        name=scheduled.code.name,
        operator=operator,
        layers=tuple(layer.name for layer in layers),
        shape=group.outputs[-1].shape,
        schedule=str(scheduled.schedule),
        tuned=scheduled.tuned,
        start_ms=start_ms,
        ms=ms,
        flops=work.flops,
        nbytes=blueprint.traffic(group),
        source=scheduled.code.source,
    )
