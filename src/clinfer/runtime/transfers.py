"""Moves arrays to and from the arena, through page-locked memory where the device has memory of its own.

A mobile GPU has none, so its arena is mapped, and the driver keeps no copy of its own in between.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from clinfer.errors import DeviceError
from clinfer.graph import Array
from clinfer.opencl import Buffer, Context, DeviceArray, PinnedMemory, Queue
from clinfer.runtime.caches import CacheArray

UNSTAGED = range(1 << 20, 12 << 20)
"""The bytes of arrays that are left to the driver. It overlaps its own copying with the transfer, at less cost than
waking threads has. Larger ones are worth the threads."""

SMALL = 32 << 10
"""Up to this size, the calls cost more than the bytes."""

MOST_STAGED = 256 << 20
COPIERS = 5
"""Threads beside the caller's."""
_NO_BYTES: Array = np.empty(0, np.uint8)


class Transfers:
    """The copies of one run between the host and the device.

    Between `begin` and `end`, transfers may still be under way.
    """

    def __init__(self, context: Context, check_each: bool = True) -> None:
        self._context, self._check_each = context, check_each
        self._staged = not context.device.shares_host_memory
        self._staging: PinnedMemory | None = None
        self._bytes, self._view, self._address = _NO_BYTES, _NO_BYTES.data, 0
        self._copiers = ThreadPoolExecutor(COPIERS, "clinfer-copy")
        self._used = 0
        self._arrivals: list[tuple[Array, Array]] = []
        self.maps = False
        """Whether large arrays are read and written where the device has them."""
        self._last: list[tuple[Buffer, int, Array]] = []
        """The downloads that make the host wait, and so come last."""
        self._unfinished = False

    def begin(self) -> None:
        if self._unfinished:  # The last run was interrupted.
            self._context.wait()
        self._unfinished = True
        if self._staged and self._bytes.size < self._used <= MOST_STAGED:
            nbytes = min(max(self._used, 2 * self._bytes.size), MOST_STAGED)  # Locking pages takes milliseconds.
            self._release_staging()
            with suppress(DeviceError):  # Pageable memory is only slower.
                self._staging = self._context.pinned(nbytes)
                array = self._staging.array
                self._view, self._address = array.data, array.ctypes.data
                self._bytes = array  # Last, since its size is what lets the others be used.
        self._used, self._arrivals, self._last = 0, [], []

    def _room(self, nbytes: int) -> Array | None:
        """None until the staging area has grown to what the last run asked for."""
        start, self._used = self._used, self._used + nbytes + -nbytes % 256
        return self._bytes[start : start + nbytes] if self._staging and self._used <= self._bytes.size else None

    def _is_mapped(self, queue: Queue, array: Array) -> bool:
        """A profile wants a command to time."""
        return self.maps and array.nbytes > SMALL and queue is self._context.queue

    def _is_unstaged(self, array: Array) -> bool:
        return self._staged and array.nbytes in UNSTAGED

    def _copied(self, target: Array, source: Array) -> Iterator[slice]:
        """Each piece, when it is there."""
        size = -(-source.size // (4096 * (COPIERS + 1))) * 4096
        first, *others = (slice(start, start + size) for start in range(0, source.size, size))
        later = self._copiers.map(functools.partial(_copy, target, source), others)
        yield _copy(target, source, first)
        yield from later

    def upload(self, queue: Queue, array: Array, buffer: Buffer, offset: int) -> None:
        if self._is_unstaged(array):
            queue.write(buffer, array, offset=offset)
            return
        start, room = self._used, self._room(array.nbytes)
        unwatched = not self._check_each and queue is self._context.queue  # A profile's queue needs every event.
        if unwatched and room is not None and 0 < room.size <= SMALL:
            self._view[start : start + room.size] = array.tobytes()
            queue._write_unwatched(buffer, offset, self._address + start, room.size)
        elif self._is_mapped(queue, array):
            with queue.mapped(buffer, "write", offset=offset, nbytes=array.nbytes) as there:
                np.copyto(there.view(array.dtype.newbyteorder("=")).reshape(array.shape), array)
        elif room is None:
            queue.write(buffer, array, offset=offset, blocking=False)
        elif array.nbytes < UNSTAGED.stop:
            np.copyto(room.view(array.dtype).reshape(array.shape), array)
            queue.write(buffer, room, offset=offset, blocking=False)
        else:
            for piece in self._copied(room, array.ravel().view(np.uint8)):
                queue.write(buffer, room[piece], offset=offset + piece.start, blocking=False)
                queue.flush()

    def upload_together(self, queue: Queue, arrays: Sequence[tuple[Array, int]], buffer: Buffer) -> None:
        """Small arrays at rising offsets, in one command. It overwrites what lies between them."""
        (_, first), (last, offset) = arrays[0], arrays[-1]
        start, room = self._used, self._room(offset + last.nbytes - first)
        if room is None or not room.size:
            for array, offset in arrays:
                queue.write(buffer, array, offset=offset, blocking=False)
            return
        view, shift = self._view, start - first
        for array, offset in arrays:
            view[shift + offset : shift + offset + array.nbytes] = array.tobytes()
        if self._check_each or queue is not self._context.queue:
            queue.write(buffer, room, offset=first, blocking=False)
        else:
            queue._write_unwatched(buffer, first, self._address + start, room.size)

    def download(self, queue: Queue, buffer: Buffer, offset: int, array: Array) -> None:
        if self._is_mapped(queue, array) or self._is_unstaged(array):
            self._last.append((buffer, offset, array))
            return
        room = self._room(array.nbytes)
        queue.read(buffer, array if room is None else room, offset=offset, blocking=False)
        if room is not None:
            self._arrivals.append((array.reshape(-1).view(np.uint8), room))

    def end(self, queue: Queue) -> None:
        while self._last:
            buffer, offset, array = self._last.pop()
            if not self._is_mapped(queue, array):
                queue.read(buffer, array, offset=offset)
                continue
            with queue.mapped(buffer, "read", offset=offset, nbytes=array.nbytes) as there:
                array.reshape(-1).view(np.uint8)[:] = there
        if self._check_each:
            queue.wait()
        else:
            queue._wait_for_last()
        for target, room in self._arrivals:
            if room.size < UNSTAGED.stop:
                target[:] = room
            else:
                list(self._copied(target, room))
        self._unfinished, self._arrivals = False, []

    def end_if_unused(self) -> bool:
        """Ends without waiting for the queue, if no array of the host's is on its way."""
        self._unfinished = self._used > 0 or bool(self._last)
        return not self._unfinished

    def _release_staging(self) -> None:
        staging, self._staging, self._bytes = self._staging, None, _NO_BYTES
        self._view = _NO_BYTES.data
        if staging:
            staging.release()

    def release(self) -> None:
        self._copiers.shutdown()
        self._release_staging()


def downloaded(queue: Queue, value: Any) -> Any:
    """A `DeviceArray` or a cache as a new array on the host, and anything else as it is."""
    if type(value) is CacheArray:
        return np.asarray(value)
    if not isinstance(value, DeviceArray):
        return value
    array = np.empty(value.shape, value.dtype)
    queue.read(value.buffer, array)
    return array


def _copy(target: Array, source: Array, piece: slice) -> slice:
    target[piece] = source[piece]
    return piece
