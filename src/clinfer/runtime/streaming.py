"""Runs many inputs in order, moving one's arrays while the device computes another."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import deepcopy
from typing import Any

import numpy as np

from clinfer.errors import ClosedError
from clinfer.formats.model import Values
from clinfer.opencl import Buffer, Context, DeviceArray
from clinfer.opencl.driver import calls
from clinfer.runtime.engine import PLANS_KEPT
from clinfer.runtime.prepared import Allocate
from clinfer.runtime.transfers import Transfers

IN_FLIGHT = 2
WORTH_OVERLAPPING = 128 << 10
"""Fewer bytes cross the bus about as fast as the device copies them, so they travel with their run."""
_PATIENCE_SECONDS = 5

Run = Callable[[Values, Allocate | None], Values]


class _Slot:
    """The device memory of one item in flight, which later items use again."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: dict[int, Buffer] = {}
        self._taken = 0

    def take(self, nbytes: int) -> Buffer:
        number, self._taken = self._taken, self._taken + 1
        if number not in self._buffers or self._buffers[number].nbytes < nbytes:
            self._buffers.pop(number, None)
            self._buffers[number] = self._context.buffer(nbytes)
        return self._buffers[number]

    def start_again(self) -> None:
        self._taken = 0

    def release(self) -> None:
        for buffer in self._buffers.values():
            buffer.release()


class Pipeline:
    """The caller's thread moves arrays on a second queue, while a worker thread runs the model on the first.

    Each side waits for its own queue before it hands an item over, so the queues need no events between them.
    """

    def __init__(self, context: Context, run: Run) -> None:
        self._run = run
        self._queue, self._transfers = context.new_queue(), Transfers(context)
        self._worker = ThreadPoolExecutor(1, "clinfer-stream")
        self._slots = deque(_Slot(context) for _ in range(IN_FLIGHT))
        self._pending: deque[Future[Values]] = deque()
        self._output_bytes: dict[object, int] = {}
        self._lock, self._closed = threading.RLock(), False

    def results(self, items: Iterator[Values]) -> Generator[Values, None, None]:
        failure = None
        while True:
            try:
                self._submit(next(items))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(self._pending) == IN_FLIGHT:
                yield self._collect()
        while self._pending:
            yield self._collect()
        if failure is not None:
            raise failure
        self._check_open()

    def _submit(self, values: Values) -> None:
        plain = all(isinstance(value, np.ndarray) for value in values.values())
        shapes = tuple((name, value.shape) for name, value in values.items()) if plain else None
        if shapes not in self._output_bytes:
            self._run_here(values, shapes)
            return
        with self._lock:
            self._check_open()
            self._slots.rotate()
            slot = self._slots[0]
            slot.start_again()
            allocate = slot.take if self._output_bytes[shapes] >= WORTH_OVERLAPPING else None
            self._pending.append(self._worker.submit(self._run, self._uploaded(values, slot), allocate))

    def _run_here(self, values: Values, shapes: object) -> None:
        """New shapes may mean compiling and tuning, which Ctrl-C can stop only in the caller's thread."""
        wait(list(self._pending))
        outputs = self._run(values, None)
        if len(self._output_bytes) >= PLANS_KEPT:
            self._output_bytes.clear()
        if shapes is not None:
            self._output_bytes[shapes] = sum(getattr(output, "nbytes", 0) for output in outputs.values())
        done: Future[Values] = Future()
        done.set_result(outputs)
        self._pending.append(done)

    def _uploaded(self, values: Values, slot: _Slot) -> Values:
        """Nothing in the result refers to the producer's arrays, which it may now overwrite."""
        large = [name for name, value in values.items() if _is_large(value)]
        own: Values = {name: deepcopy(value) for name, value in values.items() if name not in large}
        if large:
            self._transfers.begin()
            for name in large:
                array = values[name]
                own[name] = DeviceArray(slot.take(array.nbytes), array.shape, array.dtype)
                self._transfers.upload(self._queue, array, own[name].buffer, 0)
            self._transfers.end(self._queue)
        return own

    def _collect(self) -> Values:
        self._check_open()  # Before the lock too, which a forked child may have inherited taken.
        with self._lock:
            self._check_open()
            outputs = self._pending[0].result()
            self._pending.popleft()
            resident = {name: value for name, value in outputs.items() if isinstance(value, DeviceArray)}
            if resident:
                self._transfers.begin()
                for name, value in resident.items():
                    outputs[name] = np.empty(value.shape, value.dtype)
                    self._transfers.download(self._queue, value.buffer, 0, outputs[name])
                self._transfers.end(self._queue)
        return outputs

    def _check_open(self) -> None:
        if calls.forked:
            raise ClosedError("a stream cannot be used after fork")
        if self._closed:
            raise ClosedError("this Session is closed")

    def close(self) -> None:
        if calls.forked:
            return
        with self._lock:
            self._closed = True
            # The garbage collector may call this in a thread that the worker is waiting for, so the wait has an end.
            busy = wait([job for job in list(self._pending) if not job.cancel()], _PATIENCE_SECONDS).not_done
            self._worker.shutdown(wait=not busy)
            if not busy:  # Otherwise the worker's references are the last.
                for slot in self._slots:
                    slot.release()
            self._slots.clear()
            self._pending.clear()
            self._transfers.release()
            self._queue.release()


def _is_large(array: Any) -> bool:
    return bool(array.nbytes >= WORTH_OVERLAPPING and not array.dtype.hasobject)
