"""Drivers as libraries: asking one for its platforms, and having the loader take one that no ICD file names."""

import ctypes
import os
import re
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

from clinfer.errors import DeviceError

EXTRA_LIBRARIES = "OCL_ICD_FILENAMES"
"""The loaders' own variable. They read it at the first OpenCL call, and child processes inherit it."""

_LIST_PLATFORMS = CFUNCTYPE(c_int, c_uint, POINTER(c_void_p), POINTER(c_uint))
_DESCRIBE_PLATFORM = CFUNCTYPE(c_int, c_void_p, c_uint, c_size_t, c_char_p, c_void_p)
_VERSION, _NAME = 0x0901, 0x0902
_MOST_PLATFORMS = 64


class Offered(NamedTuple):
    """A platform, as a library gave it."""

    address: int
    name: str
    version: str


def names_library(spec: object) -> bool:
    return re.search(r"\.(so(\.[0-9]+)*|dll|dylib)$", str(spec), re.IGNORECASE) is not None


def add_to_loader(library: str) -> None:
    listed = extra_libraries()
    library = os.path.abspath(library) if os.path.exists(library) else library
    if library not in listed:
        os.environ[EXTRA_LIBRARIES] = os.pathsep.join([*listed, library])


def extra_libraries() -> list[str]:
    return [each for each in os.environ.get(EXTRA_LIBRARIES, "").split(os.pathsep) if each]


def driver_platforms(library: str) -> list[Offered]:
    """What a driver offers a loader."""
    loaded = _load(library)
    entry = None
    if hasattr(loaded, "clGetExtensionFunctionAddress"):
        find = CFUNCTYPE(c_void_p, c_char_p)(("clGetExtensionFunctionAddress", loaded))
        entry = find(b"clIcdGetPlatformIDsKHR")
    if entry:
        return _platforms(_LIST_PLATFORMS(entry))
    if hasattr(loaded, "clGetPlatformIDs"):
        raise DeviceError(
            f"{library} is a loader, or a driver that no loader can take (it lacks cl_khr_icd): "
            f"use it in place of the loader, by starting the program with LD_PRELOAD={library}"
        )
    raise DeviceError(f"{library} is no OpenCL driver")


def loader_platforms(library: str) -> list[Offered]:
    """What a loader offers a program."""
    return _platforms(_LIST_PLATFORMS(("clGetPlatformIDs", _load(library))))


def _load(library: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(os.path.abspath(library) if os.path.exists(library) else library)
    except OSError as error:
        raise DeviceError(f"cannot load {library}: {str(error).removeprefix(f'{library}: ')}") from None


def _platforms(list_platforms: "ctypes._CFunctionType") -> list[Offered]:
    addresses, count = (c_void_p * _MOST_PLATFORMS)(), c_uint()
    if list_platforms(_MOST_PLATFORMS, addresses, count) != 0:
        return []
    return [Offered(each, _text(each, _NAME), _text(each, _VERSION)) for each in addresses[: count.value] if each]


def describing_function(platform: int) -> int:
    """The address of a platform's clGetPlatformInfo: the second in the table of functions that it begins with."""
    address: int = ctypes.cast(platform, POINTER(POINTER(c_void_p)))[0][1]
    return address


def _text(platform: int, field: int) -> str:
    text = ctypes.create_string_buffer(1024)
    _DESCRIBE_PLATFORM(describing_function(platform))(platform, field, len(text), text, None)
    return text.value.decode(errors="replace").strip()
