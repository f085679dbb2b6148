"""PoCL's CPU device lives in this process: its buffers are host memory, and its programs are shared libraries.

So the host can work in buffers directly, and call a program's functions. The work-stealing chain builds on both.
"""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clinfer.opencl.bindings import cl
from clinfer.opencl.driver import Handle, calls
from clinfer.opencl.memory import Buffer
from clinfer.opencl.queue import Queue
from clinfer.opencl.quirks.quirk import CheckFailed, Quirk

if TYPE_CHECKING:
    from clinfer.opencl.context import Context


class _SymbolInfo(ctypes.Structure):
    """C's `Dl_info`, which `dladdr` fills in."""

    _fields_ = (("file", ctypes.c_char_p), ("base", ctypes.c_void_p), ("rest", ctypes.c_void_p * 2))


_POPULATE_READ = 22
_LOADED_ONLY = 0x5
"""RTLD_LAZY | RTLD_NOLOAD"""


def bytes_of(queue: Queue, buffer: Buffer, keep_alive: bool = True) -> NDArray[np.uint8]:
    """The very memory that kernels see, once the queue has been waited for."""
    enqueue: Handle = cl.enqueue_map_buffer
    with calls:
        shape = (max(buffer.nbytes, 1),)
        mapped = enqueue(queue.handle, buffer.handle, cl.map_flags.READ, 0, shape, np.uint8, is_blocking=False)[0]
        memory: Any = (ctypes.c_uint8 * buffer.nbytes).from_address(address_of(mapped))
        mapped.base.release(queue.handle)
    memory.owner = buffer.handle if keep_alive else None
    return np.frombuffer(memory, np.uint8)


def address_of(array: NDArray[Any]) -> int:
    """Of its first element. Every run asks for every input's, and NumPy's own answer takes four times as long."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):  # Read-only or empty.
        return array.ctypes.data


def function_at(address: int, arguments: int) -> Callable[..., None]:
    """A function of a program that has just run, taking addresses. PoCL unloads idle programs, so this holds it."""
    linker, info = ctypes.CDLL(None), _SymbolInfo()
    linker.dlopen.restype = ctypes.c_void_p
    library = linker.dladdr(ctypes.c_void_p(address), ctypes.byref(info)) and linker.dlopen(info.file, _LOADED_ONLY)
    if not library:
        raise CheckFailed("the driver's compiled code cannot be called from the host")
    # A load under an empty mask never brings in its page of constants, and takes 50 times as long while that is absent.
    with suppress(OSError):
        linker.madvise(ctypes.c_void_p(info.base), ctypes.c_size_t(os.path.getsize(info.file)), _POPULATE_READ)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)
    weakref.finalize(function, linker.dlclose, ctypes.c_void_p(library)).atexit = False
    return function


def _check(context: "Context") -> None:
    """Of the memory. Calls are checked with each program, which spares compiling one for the purpose."""
    seen = np.empty(4, np.uint8)
    with context.new_queue() as queue, context.upload(np.zeros(4, np.uint8)) as buffer:
        memory = bytes_of(queue, buffer)
        queue.wait()
        memory[:] = 1
        queue.read(buffer, seen)
    if not seen.all():
        raise CheckFailed("a buffer is not the memory that mapping it gives")


IN_PROCESS = Quirk(
    "in-process",
    "the calling thread runs an executable's compiled kernels itself, on arrays where they lie",
    concerns=lambda device: device.is_pocl and device.kind == "cpu" and sys.platform == "linux",
    tried_on=("3.0", "3.1", "5.0", "6.0", "7.1"),
    only_where_tried=True,
    check=_check,
)
