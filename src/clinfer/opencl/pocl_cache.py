"""The folder in which PoCL compiles.

Left alone, PoCL keeps every tuning candidate for ever, offers no device if it cannot write, and ends the process if
the disk fills up. So it gets a folder of ours. Every process that uses the folder holds a shared lock until it ends,
and entries are deleted only under the exclusive one, since PoCL reads them again at any later launch.
"""

import atexit
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from clinfer.errors import DeviceError

MAX_BYTES = 512 << 20
_VARIABLE = "POCL_CACHE_DIR"
_LOCK = "clinfer.lock"
_SECONDS_BETWEEN_TRIMS = 3600
_LARGEST_FILE = 4 << 20
_BYTES_A_PROGRAM = 256 << 10


def folder() -> Path:
    return platformdirs.user_cache_path("clinfer").absolute() / "pocl"


def claim() -> None:
    """Call once, before any driver starts. A folder that the user chose is left to the user."""
    chosen = os.environ.get(_VARIABLE)
    if sys.platform == "win32" or (chosen and not os.path.exists(os.path.join(chosen, _LOCK))):
        return
    try:
        _use(folder())
    except OSError:
        with suppress(OSError):
            lent, owner = tempfile.mkdtemp(prefix="clinfer-pocl-"), os.getpid()
            atexit.register(lambda: shutil.rmtree(lent, ignore_errors=True) if os.getpid() == owner else None)
            _use(Path(lent))


def check_room(programs: int) -> None:
    """Raises an error where building or loading so many programs could end the process."""
    if chosen := os.environ.get(_VARIABLE):
        try:
            _probe(Path(chosen), programs)
        except OSError as error:
            raise DeviceError(
                f"PoCL cannot write its compiled kernels to {chosen}: {error.strerror}. "
                f"Make room there, or set {_VARIABLE} to another folder"
            ) from None


def nbytes() -> int:
    return sum(size for _, size, _ in _entries(folder()))


def clear() -> bool:
    """False if a running process, this one included, may still need the entries. They are then kept."""
    try:
        with (folder() / _LOCK).open("rb") as lock:
            alone = _take(lock.fileno(), alone=True)
            if alone:
                _trim(folder(), 0)
            return alone
    except OSError:
        return not _entries(folder())


def _use(place: Path) -> None:
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(place / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if time.time() - os.fstat(lock).st_mtime > _SECONDS_BETWEEN_TRIMS and _take(lock, alone=True):
            _trim(place, MAX_BYTES)
            os.utime(lock)
        _take(lock, alone=False)
        _probe(place, programs=100)
    except BaseException:
        os.close(lock)
        raise
    os.environ[_VARIABLE] = str(place)


def _take(lock: int, alone: bool) -> bool:
    """Where the file system has no locks nobody is ever alone, so nothing is deleted."""
    import fcntl  # Not on Windows.

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    except OSError:
        return False
    return True


def _probe(place: Path, programs: int) -> None:
    place.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(buffering=0, dir=place) as file:
        file.seek(_LARGEST_FILE)
        file.write(b"\0")
    if shutil.disk_usage(place).free < _LARGEST_FILE + programs * _BYTES_A_PROGRAM:
        raise OSError(0, "The disk is nearly full")


def _entries(place: Path) -> list[tuple[float, int, Path]]:
    """When each program was last used, its bytes, and its folder; and likewise the loose files that PoCL forgets."""
    found = []
    for path in (*place.glob("??/*"), *place.glob("tempfile_*")):
        with suppress(OSError):
            statuses = [each.stat() for each in (path, *path.rglob("*"))]
            found.append((max(each.st_mtime for each in statuses), sum(each.st_size for each in statuses), path))
    return found


def _trim(place: Path, limit: int) -> None:
    kept = 0
    for _, size, path in sorted(_entries(place), reverse=True):
        kept += size
        with suppress(OSError):
            if not path.is_dir():
                path.unlink()
            elif kept > limit:
                # Out of PoCL's sight first, so that a kill leaves no half of an entry.
                shutil.rmtree(path.rename(place / f"tempfile_{path.name}"))
