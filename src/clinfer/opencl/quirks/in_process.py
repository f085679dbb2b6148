"""PoCL's CPU device lives in this process: its buffers are host memory, and its programs are shared libraries."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clinfer.errors import DeviceError
from clinfer.opencl.driver import Handle, calls
from clinfer.opencl.memory import Buffer
from clinfer.opencl.queue import Queue


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


_LOADED_ONLY = 0x5
"""RTLD_LAZY | RTLD_NOLOAD"""


class NotCallable(DeviceError):
    """The driver keeps its compiled code out of the dynamic linker's sight."""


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
    return array.ctypes.data


def function_at(address: int, arguments: int) -> Callable[..., None]:
    """A function of a program that has just run, taking addresses. PoCL unloads idle programs, so this holds it."""
    linker, info = ctypes.CDLL(None), _SymbolInfo()
    linker.dlopen.restype = ctypes.c_void_p
    library = linker.dladdr(ctypes.c_void_p(address), ctypes.byref(info)) and linker.dlopen(info.file, _LOADED_ONLY)
    if not library:
        raise NotCallable("the driver's compiled code cannot be called from the host")
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)
    weakref.finalize(function, linker.dlclose, ctypes.c_void_p(library)).atexit = False
    return function
