"""In-order command queues.

A command can fail after it was queued. Only its own event need tell: clFinish may succeed, and so may the commands
after it. So a queue keeps every event, and whatever waits for a command also checks those before it.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clinfer.errors import ClosedError, Error, InputError
from clinfer.opencl import loader
from clinfer.opencl.bindings import cl, copy_buffer, package, read_buffer, write_buffer
from clinfer.opencl.driver import Handle, OpenCLError, activity, calls
from clinfer.opencl.memory import Buffer, Image
from clinfer.opencl.program import Kernel, Launch
from clinfer.opencl.resource import Resource

_enqueue_kernel = loader.function("clEnqueueNDRangeKernel")
_enqueue_write = loader.function("clEnqueueWriteBuffer")
_adopt_event: Handle = cl.Event.from_int_ptr

_LATE = "the command failed on the device, after it was queued"
_MOST_UNCHECKED = 256
_MAP_FLAGS = {
    "read": cl.map_flags.READ,
    "write": cl.map_flags.WRITE_INVALIDATE_REGION,
    "update": cl.map_flags.READ | cl.map_flags.WRITE,
}


class Event:
    """One enqueued command. Its times, on the device's clock, need a profiling queue and wait for the command."""

    __slots__ = ("_commands", "_queue", "handle")

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        # Until it is checked: the pyopencl events that it stands for, which are all of them for a run of launches.
        self._commands: Sequence[Handle] = ()
        self._queue: Queue | None = None

    def wait(self) -> None:
        """Raises if this command failed, or one before it on its queue."""
        with calls:
            failure = failure_among([self.handle])
            if self._queue:
                self._queue._check(self)
                self._queue._raise_failure()
            if failure:
                raise failure

    @property
    def start_ns(self) -> int:
        return self._time(cl.profiling_info.START)

    @property
    def end_ns(self) -> int:
        return self._time(cl.profiling_info.END)

    def _time(self, moment: int) -> int:
        self.wait()
        with calls:
            return int(self.handle.get_profiling_info(moment))


class Queue(Resource):
    """Commands that run one after another. From `Context.queue`.

    Once a command has failed, no memory that the queue wrote can be trusted, so every later wait raises too.
    """

    def __init__(self, handle: Handle, owner: Resource) -> None:
        super().__init__(handle, owner)
        # A transfer's event also keeps its host array alive, and dropping the event waits for it.
        self._unchecked: deque[Event] = deque()
        self._checking = threading.RLock()
        self._failure: OpenCLError | None = None
        self._spent: object = ()

    def dispatch(
        self, kernel: Kernel, groups: tuple[int, ...], group_size: tuple[int, ...], *, event: bool = False
    ) -> Event | None:
        """Enqueue one bound kernel, and return its event if asked to."""
        enqueued = self._enqueue(Launch(kernel, groups, group_size))
        return enqueued if event else None

    def run(self, launches: Iterable[Launch], flush_every: int = 0, check_each: bool = True) -> None:
        """Enqueue launches as fast as can be. Mali needs `flush_every` at a few dozen.

        Unless `check_each`, only the last is checked for failure, which is enough where one fails all that follow.
        """
        commands: list[Handle] = []
        try:
            self._launch(launches, commands, flush_every, check_each)
        finally:
            if commands:
                self._track(*commands)
        self._spent = ()

    def write(self, target: Buffer | Image, array: NDArray[Any], *, offset: int = 0, blocking: bool = True) -> Event:
        """Copy an array to the device. Unless `blocking`, leave the array unchanged until the event is done."""
        array = host_bytes(array)
        with calls:
            if isinstance(target, Image):
                region = _whole_image(target, array, offset)
                done = package().enqueue_copy(
                    self.handle, target.handle, array, origin=(0, 0), region=region, is_blocking=blocking
                )
            else:
                target.check_range(offset, array.nbytes)
                if array.nbytes == 0:
                    return self._nothing(blocking)
                done = write_buffer(self.handle, target.handle, array, offset, None, blocking)
            return self._transferred(done, blocking)

    def read(self, source: Buffer | Image, out: NDArray[Any], *, offset: int = 0, blocking: bool = True) -> Event:
        """Fill `out` from the device. Unless `blocking`, its contents count only once the event is done."""
        if not (isinstance(out, np.ndarray) and out.flags.carray and out.dtype.isnative) or out.dtype.hasobject:
            raise InputError("reading needs a writable, C-contiguous array of numbers in native byte order")
        with calls:
            if isinstance(source, Image):
                region = _whole_image(source, out, offset)
                done = package().enqueue_copy(
                    self.handle, out, source.handle, origin=(0, 0), region=region, is_blocking=blocking
                )
            else:
                source.check_range(offset, out.nbytes)
                if out.nbytes == 0:
                    return self._nothing(blocking)
                done = read_buffer(self.handle, source.handle, out, offset, None, blocking)
            return self._transferred(done, blocking)

    def copy(
        self, source: Buffer, target: Buffer, nbytes: int, *, source_offset: int = 0, target_offset: int = 0
    ) -> Event:
        source.check_range(source_offset, nbytes)
        target.check_range(target_offset, nbytes)
        if nbytes == 0:
            return self.marker()
        with calls:
            place = {"byte_count": nbytes, "src_offset": source_offset, "dst_offset": target_offset}
            return self._track(copy_buffer(self.handle, source.handle, target.handle, **place))

    def fill(self, buffer: Buffer, byte: int) -> Event:
        """Set every byte of a buffer. 0xFF makes floats NaN."""
        if not 0 <= byte <= 255:
            raise InputError(f"a buffer is filled with a byte from 0 to 255, not {byte}")
        if buffer.nbytes == 0:
            return self.marker()
        pattern = bytes([byte]) * (4 if buffer.nbytes % 4 == 0 else 1)
        with calls:
            return self._track(cl.enqueue_fill_buffer(self.handle, buffer.handle, pattern, 0, buffer.nbytes))

    @contextmanager
    def mapped(
        self,
        buffer: Buffer,
        access: Literal["read", "write", "update"] = "update",
        *,
        offset: int = 0,
        nbytes: int | None = None,
    ) -> Iterator[NDArray[np.uint8]]:
        """A buffer's bytes on the host, valid inside the block only. "write" discards what they held."""
        if access not in _MAP_FLAGS:
            raise InputError(f"access is one of {', '.join(_MAP_FLAGS)}, not {access!r}")
        nbytes = buffer.nbytes - offset if nbytes is None else nbytes
        buffer.check_range(offset, nbytes)
        if nbytes == 0:
            yield np.empty(0, np.uint8)
            return
        queue = self.handle
        with calls:
            array, done = _map(queue, buffer.handle, access, offset, nbytes)
            self._transferred(done, blocking=True)
        if access == "read":
            array.flags.writeable = False
        try:
            yield array
        finally:
            with calls:
                self._track(array.base.release(queue))

    def marker(self) -> Event:
        """An event that is done when all earlier commands are."""
        with calls:
            return self._track(cl.enqueue_marker(self.handle))

    def flush(self) -> None:
        """Hand all commands to the device, without waiting."""
        with calls:
            self.handle.flush()

    def wait(self) -> None:
        """Wait for all commands. Raises if one has failed."""
        self._drain()
        self._raise_failure()

    def release(self) -> None:
        if not calls.forked:
            with self._checking:
                for event in list(self._unchecked):
                    event._commands = ()
                self._unchecked.clear()
                self._spent = ()
        super().release()

    def _write_unwatched(self, target: Buffer, offset: int, address: int, nbytes: int) -> None:
        """As `write` without blocking, at half the cost, where a failure fails all that follows.

        The caller keeps the host's memory alive until a later command has ended.
        """
        target.check_range(offset, nbytes)
        next(activity)
        with calls:
            handles = c_void_p(self.handle.int_ptr), c_void_p(target.handle.int_ptr)
            place = c_size_t(offset), c_size_t(nbytes), c_void_p(address)
            if status := _enqueue_write(*handles, 0, *place, 0, None, None):
                loader.check(_enqueue_write, status, f"writing {nbytes:,} bytes")

    def _make_resident(self, memory: Iterable[Resource]) -> None:
        """Brings all of it to the device at once."""
        with calls:
            self._track(cl.enqueue_migrate_mem_objects(self.handle, [each.handle for each in memory]))

    def _wait_for_last(self) -> None:
        """As `wait`, for a driver on which a failure fails all that follows.

        The events are kept until the device is busy again, since releasing them takes as long as a small kernel.
        """
        with calls, self._checking:
            events = list(self._unchecked)
            # Threads may have listed their events in another order than they queued them.
            last = [each for event in events for each in event._commands[-1:]]
            self._failure = self._failure or failure_among(last)
            self._spent = [event._commands for event in events], events
            for event in events:
                event._commands = ()
                self._unchecked.popleft()
        self._raise_failure()

    def _drain(self) -> None:
        """As `wait`, but silent about a failure that was raised before, which suits closing."""
        with calls:
            try:
                last = self._unchecked[-1]
            except IndexError:
                last = None
            self.handle.finish()
            if last:
                self._check(last)

    def _launch(
        self, launches: Iterable[Launch], commands: list[Handle], flush_every: int = 0, each: bool = True
    ) -> None:
        """Adds the pyopencl event of each launch, or of the last, to `commands`, which are the caller's to check."""
        handle, made = self.handle, c_void_p()
        queue, pointer = c_void_p(handle.int_ptr), byref(made)
        unwatched = len(launches) - 1 if not each and isinstance(launches, list | tuple) else 0
        with calls:
            for count, launch in enumerate(launches, 1):
                kernel, into = launch.kernel._ready, pointer if count > unwatched else None
                if kernel is None:
                    raise _not_ready(launch.kernel)
                if status := _enqueue_kernel(queue, kernel, *launch._range, into):
                    what = f"kernel {launch.kernel.name!r} as {launch.groups} groups of {launch.group_size}"
                    loader.check(_enqueue_kernel, status, what)
                if into is not None:
                    commands.append(_adopt_event(made.value, False))
                if flush_every and count % flush_every == 0:
                    handle.flush()

    def _enqueue(self, launch: Launch) -> Event:
        commands: list[Handle] = []
        self._launch([launch], commands)
        return self._track(*commands)

    def _track(self, *commands: Handle) -> Event:
        """The event of the last command, which stands for them all."""
        next(activity)
        event = Event(commands[-1])
        event._commands, event._queue = commands, self
        self._unchecked.append(event)
        if len(self._unchecked) > _MOST_UNCHECKED:
            with suppress(IndexError):  # Another thread may have checked them meanwhile.
                self._unchecked[_MOST_UNCHECKED // 2].wait()
        return event

    def _check(self, last: Event) -> None:
        """Looks at the commands up to one that has ended. Threads may share a queue, so it remembers a failure."""
        with self._checking:
            if not last._commands:
                return
            events = list(self._unchecked)
            del events[events.index(last) + 1 :]
            failure = None if self._failure else failure_among([each for event in events for each in event._commands])
            self._failure = self._failure or failure
            for event in events:
                event._commands = ()
                self._unchecked.popleft()
        if failure:
            self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure:
            raise OpenCLError(*self._failure.args)

    def _transferred(self, done: Handle, blocking: bool) -> Event:
        event = self._track(done)
        if blocking:
            self._check(event)
            self._raise_failure()
        return event

    def _nothing(self, blocking: bool) -> Event:
        """Stands in for a transfer of no bytes, which OpenCL refuses."""
        event = self.marker()
        if blocking:
            event.wait()
        return event


def failure_among(commands: Sequence[Handle]) -> OpenCLError | None:
    """Waits for pyopencl events, and gives the failure of the first whose command failed."""
    try:
        if commands:
            cl.wait_for_events(commands)
    except cl.Error as error:
        said: Handle = error
        failure = OpenCLError(said.routine, said.code, _LATE)
        with suppress(cl.Error):  # The context may be beyond answering.
            for command in commands:
                if (status := command.command_execution_status) < 0:
                    kinds = package().command_type
                    return OpenCLError(f"CL_COMMAND_{kinds.to_string(command.command_type, '%d')}", status, _LATE)
        return failure
    return None


def map_bytes(queue: Handle, buffer: Handle, access: str, offset: int, nbytes: int) -> Handle:
    """An array of bytes that stays mapped until its base is released or dropped."""
    array, done = _map(queue, buffer, access, offset, nbytes)
    if failure := failure_among([done]):
        raise failure
    return array


def _map(queue: Handle, buffer: Handle, access: str, offset: int, nbytes: int) -> Handle:
    enqueue: Handle = cl.enqueue_map_buffer
    return enqueue(queue, buffer, _MAP_FLAGS[access], offset, (nbytes,), np.uint8)


def host_bytes(array: NDArray[Any]) -> NDArray[Any]:
    """An array as a device expects it: C order, native byte order. Copies only when it must."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.hasobject:
        raise InputError(f"expected a NumPy array of numbers, got {getattr(array, 'dtype', type(array).__name__)}")
    return np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="))


def _whole_image(image: Image, array: NDArray[Any], offset: int) -> tuple[int, int]:
    if offset or array.dtype != image.dtype or array.nbytes != image.nbytes:
        raise InputError(
            f"an image of {image.dtype}{list(image.shape)} is transferred whole, "
            f"not as {array.dtype}{list(array.shape)} at offset {offset}"
        )
    return image.shape[1], image.shape[0]


def _not_ready(kernel: Kernel) -> Error:
    if kernel.released:
        return ClosedError(f"kernel {kernel.name!r} was released, or its context was unloaded or closed")
    return ClosedError(f"kernel {kernel.name!r} has no arguments bound, or one of them was released")
