"""Maps a model's files into memory, so that weights take none of their own on the way to the device."""

import contextlib
import mmap
import os
import stat
import weakref
from pathlib import Path

import numpy as np

from clinfer.errors import ModelError
from clinfer.graph import Array, DType

_WORTH_RETURNING = 16 << 10


def mapped(path: Path, role: str) -> memoryview:
    """Only regular files: opening a pipe or a device can wait for ever."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"cannot read {role}: it is not a regular file")
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b"")
    except OSError as error:
        raise ModelError(f"cannot read {role}: {error.strerror}") from error
    except ValueError as error:  # a NUL in the name
        raise ModelError(f"cannot read {role}: {error}") from error


def borrowed(data: memoryview, dtype: DType, count: int) -> Array:
    """A view of stored numbers. Once it and its views are gone, the file's pages no longer count as ours.

    All the file's pages go, since the system maps a page's neighbours too. Any still in use come back when read.
    """
    array = np.frombuffer(data, dtype, count)
    if isinstance(data.obj, mmap.mmap) and array.nbytes > _WORTH_RETURNING and hasattr(mmap, "MADV_DONTNEED"):
        weakref.finalize(array, _return_pages, data.obj).atexit = False
    return array


def _return_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # Refused in a process that has locked its memory.
        mapping.madvise(mmap.MADV_DONTNEED)


def mapped_inside(folder: Path, location: str) -> memoryview:
    """A file that a model names. Neither its name nor a link may lead out of the model's folder."""
    role, folder = f"its external data {location!r}", Path(os.path.realpath(folder))
    if "\0" in location:
        raise ModelError(f"{role} is no file name")
    path = Path(os.path.realpath(folder / location))
    named_inside = not os.path.isabs(location) and Path(os.path.normpath(folder / location)).is_relative_to(folder)
    if not (named_inside and (path.is_relative_to(folder) or _is_hub_blob(path, folder))):
        raise ModelError(f"{role} lies outside the model's folder")
    return mapped(path, role)


def _is_hub_blob(path: Path, folder: Path) -> bool:
    """Hugging Face's cache links CACHE/models--NAME/snapshots/... to models--NAME/blobs/*, or on to CACHE/blobs/*/*."""
    repositories = (each.parent for each in folder.parents if each.name == "snapshots")
    return any(
        path.parent == repository / "blobs" or path.parent.parent == repository.parent / "blobs"
        for repository in repositories
        if repository.name.startswith("models--")
    )
