"""Device memory for the outputs of a run that leaves them there."""

from collections.abc import Callable

from clinfer.opencl import Buffer, Context

Allocate = Callable[[int], Buffer]
"""Gives a buffer of at least so many bytes."""


class StreamSlot:
    """The device memory of one item of a stream.

    It allocates for one item of a stream, and for later ones again.

    A run that is given a slot may return before its kernels end. It then copies their report of faults to `fault`.
    """

    def __init__(self, context: Context) -> None:
        self.fault: Buffer | None = None
        self._context = context
        self._buffers: dict[int, Buffer] = {}
        self._taken = 0

    def __call__(self, nbytes: int) -> Buffer:
        number, self._taken = self._taken, self._taken + 1
        if number not in self._buffers or self._buffers[number].nbytes < nbytes:
            self._buffers.pop(number, None)
            self._buffers[number] = self._context.buffer(nbytes)
        return self._buffers[number]

    def start_again(self) -> None:
        self._taken, self.fault = 0, None

    def release(self) -> None:
        for buffer in self._buffers.values():
            buffer.release()
