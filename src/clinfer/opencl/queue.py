"""In-order command queues."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl import _cl

from clinfer.errors import ClosedError, DeviceError, Error, InputError
from clinfer.opencl.driver import Handle, calls, translate
from clinfer.opencl.memory import Buffer, Image
from clinfer.opencl.program import Kernel, Launch
from clinfer.opencl.resource import Resource

_MAX_TRANSFERS_IN_FLIGHT = 256
_MAP_FLAGS = {
    "read": cl.map_flags.READ,
    "write": cl.map_flags.WRITE_INVALIDATE_REGION,
    "update": cl.map_flags.READ | cl.map_flags.WRITE,
}


class Event:
    """One enqueued command. Its times, on the device's clock, need a profiling queue and wait for the command."""

    __slots__ = ("handle",)

    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    def wait(self) -> None:
        with calls:
            self.handle.wait()

    @property
    def start_ns(self) -> int:
        return self._time(cl.profiling_info.START)

    @property
    def end_ns(self) -> int:
        return self._time(cl.profiling_info.END)

    def _time(self, moment: int) -> int:
        with calls:
            self.handle.wait()
            return int(self.handle.get_profiling_info(moment))


class Queue(Resource):
    """Commands that run one after another. From `Context.queue`."""

    def __init__(self, handle: Handle, owner: Resource) -> None:
        super().__init__(handle, owner)
        # A transfer's event keeps its host array alive, and dropping the event waits for it.
        self._transfers: deque[Handle] = deque(maxlen=_MAX_TRANSFERS_IN_FLIGHT)

    def dispatch(
        self, kernel: Kernel, groups: tuple[int, ...], group_size: tuple[int, ...], *, event: bool = False
    ) -> Event | None:
        """Enqueue one bound kernel, and return its event if asked to."""
        enqueued = self._enqueue(Launch(kernel, groups, group_size))
        return enqueued if event else None

    def run(self, launches: Iterable[Launch], flush_every: int = 0) -> None:
        """Enqueue launches as fast as can be. Mali needs `flush_every` at a few dozen."""
        enqueue, queue = cl.enqueue_nd_range_kernel, self.handle
        launch = None
        with calls:
            try:
                if flush_every:
                    for count, launch in enumerate(launches, 1):
                        enqueue(queue, launch.kernel._ready, launch.global_size, launch.group_size)
                        if count % flush_every == 0:
                            queue.flush()
                else:
                    for launch in launches:
                        enqueue(queue, launch.kernel._ready, launch.global_size, launch.group_size)
            except (cl.Error, TypeError) as error:
                if launch is None:
                    raise
                raise _launch_failure(launch, error) from None

    def write(self, target: Buffer | Image, array: NDArray[Any], *, offset: int = 0, blocking: bool = True) -> Event:
        """Copy an array to the device. Unless `blocking`, leave the array unchanged until the event is done."""
        array = host_bytes(array)
        with calls:
            if isinstance(target, Image):
                region = _whole_image(target, array, offset)
                done = _cl._enqueue_write_image(self.handle, target.handle, (0, 0), region, array, 0, 0, None, blocking)
            else:
                target.check_range(offset, array.nbytes)
                if array.nbytes == 0:
                    return self._nothing(blocking)
                done = _cl._enqueue_write_buffer(self.handle, target.handle, array, offset, None, blocking)
        return self._transferred(done, blocking)

    def read(self, source: Buffer | Image, out: NDArray[Any], *, offset: int = 0, blocking: bool = True) -> Event:
        """Fill `out` from the device. Unless `blocking`, its contents count only once the event is done."""
        if not (isinstance(out, np.ndarray) and out.flags.carray and out.dtype.isnative) or out.dtype.hasobject:
            raise InputError("reading needs a writable, C-contiguous array of numbers in native byte order")
        with calls:
            if isinstance(source, Image):
                region = _whole_image(source, out, offset)
                done = _cl._enqueue_read_image(self.handle, source.handle, (0, 0), region, out, 0, 0, None, blocking)
            else:
                source.check_range(offset, out.nbytes)
                if out.nbytes == 0:
                    return self._nothing(blocking)
                done = _cl._enqueue_read_buffer(self.handle, source.handle, out, offset, None, blocking)
        return self._transferred(done, blocking)

    def copy(
        self, source: Buffer, target: Buffer, nbytes: int, *, source_offset: int = 0, target_offset: int = 0
    ) -> Event:
        source.check_range(source_offset, nbytes)
        target.check_range(target_offset, nbytes)
        if nbytes == 0:
            return self.marker()
        with calls:
            return Event(
                _cl._enqueue_copy_buffer(
                    self.handle, source.handle, target.handle, nbytes, source_offset, target_offset
                )
            )

    def fill(self, buffer: Buffer, byte: int) -> Event:
        """Set every byte of a buffer. 0xFF makes floats NaN."""
        if not 0 <= byte <= 255:
            raise InputError(f"a buffer is filled with a byte from 0 to 255, not {byte}")
        if buffer.nbytes == 0:
            return self.marker()
        pattern = bytes([byte]) * (4 if buffer.nbytes % 4 == 0 else 1)
        with calls:
            return Event(cl.enqueue_fill_buffer(self.handle, buffer.handle, pattern, 0, buffer.nbytes))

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
            array = map_bytes(queue, buffer.handle, access, offset, nbytes)
        if access == "read":
            array.flags.writeable = False
        try:
            yield array
        finally:
            with calls:
                array.base.release(queue)

    def marker(self) -> Event:
        """An event that is done when all earlier commands are."""
        with calls:
            return Event(cl.enqueue_marker(self.handle))

    def flush(self) -> None:
        """Hand all commands to the device, without waiting."""
        with calls:
            self.handle.flush()

    def wait(self) -> None:
        """Wait for all commands."""
        with calls:
            self.handle.finish()
        self._transfers.clear()

    def release(self) -> None:
        self._transfers.clear()
        super().release()

    def _enqueue(self, launch: Launch) -> Event:
        queue = self.handle
        with calls:
            try:
                return Event(
                    cl.enqueue_nd_range_kernel(queue, launch.kernel._ready, launch.global_size, launch.group_size)
                )
            except (cl.Error, TypeError) as error:
                raise _launch_failure(launch, error) from None

    def _transferred(self, done: Handle, blocking: bool) -> Event:
        if blocking:
            self._transfers.clear()
        else:
            self._transfers.append(done)
        return Event(done)

    def _nothing(self, blocking: bool) -> Event:
        """Stands in for a transfer of no bytes, which OpenCL refuses."""
        event = self.marker()
        if blocking:
            event.wait()
        return event


def map_bytes(queue: Handle, buffer: Handle, access: str, offset: int, nbytes: int) -> Handle:
    """An array of bytes that stays mapped until its base is released or dropped."""
    enqueue: Handle = cl.enqueue_map_buffer
    return enqueue(queue, buffer, _MAP_FLAGS[access], offset, (nbytes,), np.uint8)[0]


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


def _launch_failure(launch: Launch, error: Exception) -> Error:
    what = f"kernel {launch.kernel.name!r}"
    if launch.kernel.released:
        return ClosedError(f"{what} was released, or its context was unloaded or closed")
    if launch.kernel._ready is None:
        return ClosedError(f"{what} has no arguments bound, or one of them was released")
    what += f" as {launch.groups} groups of {launch.group_size}"
    return translate(error, what) if isinstance(error, cl.Error) else DeviceError(f"cannot launch {what}: {error}")
