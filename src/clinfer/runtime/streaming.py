"""Runs many inputs in order, moving one's arrays on a second queue while the device computes another."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from clinfer.errors import ClosedError
from clinfer.opencl import Context, DeviceArray, Event
from clinfer.opencl.driver import calls
from clinfer.runtime.slots import Allocate, StreamSlot
from clinfer.runtime.transfers import Transfers

IN_FLIGHT = 2

Values = dict[str, Any]
Run = Callable[[Values, Allocate | None], Values]


class _Item(NamedTuple):
    """An item whose kernels are queued."""

    slot: StreamSlot
    inputs: Values
    outputs: Values
    done: Event


class Pipeline:
    """A stream in flight.

    The next item's kernels are queued before the last one's end. The host waits between the two queues.
    """

    def __init__(self, context: Context, run: Run) -> None:
        self._context, self._run = context, run
        self._queue, self._transfers = context.new_queue(), Transfers(context)
        self._slots = deque(StreamSlot(context) for _ in range(IN_FLIGHT))
        self._pending: deque[_Item] = deque()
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
        self._check_open()  # Before the lock too, which a forked child may have inherited taken.
        with self._lock:
            self._check_open()
            self._slots.rotate()
            slot = self._slots[0]
            slot.start_again()
            self._transfers.begin()
            inputs = {name: self._taken(value, slot) for name, value in values.items()}
            self._transfers.end(self._queue)
            outputs = self._run(dict(inputs), slot)
            self._pending.append(_Item(slot, inputs, outputs, self._context.queue.marker()))
            self._context.queue.flush()

    def _taken(self, value: Any, slot: StreamSlot) -> Any:
        """A copy, since the producer may now overwrite its own."""
        if not isinstance(value, np.ndarray | DeviceArray) or value.dtype.hasobject:
            return deepcopy(value)
        copy = DeviceArray(slot(value.nbytes), value.shape, value.dtype)
        if isinstance(value, DeviceArray):
            self._context.queue.copy(value.buffer, copy.buffer, value.nbytes).wait()
        else:
            self._transfers.upload(self._queue, value, copy.buffer, 0)
        return copy

    def _collect(self) -> Values:
        self._check_open()
        with self._lock:
            self._check_open()
            slot, inputs, outputs, done = self._pending.popleft()
            done.wait()
            fault = np.zeros(1, np.int32)
            self._transfers.begin()
            for name, value in outputs.items():
                if isinstance(value, DeviceArray):
                    outputs[name] = np.empty(value.shape, value.dtype)
                    self._transfers.download(self._queue, value.buffer, 0, outputs[name])
            if slot.fault:
                self._transfers.download(self._queue, slot.fault, 0, fault)
            self._transfers.end(self._queue)
            # An ordinary run then names the fault, or gets past a stall.
            return self._run(inputs, None) if fault[0] else outputs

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
            for slot in self._slots:
                slot.release()
            self._pending.clear()
            self._transfers.release()
            self._queue.release()
