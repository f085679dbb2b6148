"""The folder of the program cache, PoCL's files and the default tuning file."""

import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs


def cache_home() -> Path:
    """In the user's cache folder or, for a user without a home, among the temporary files. It may be unwritable."""
    with suppress(RuntimeError, KeyError):
        folder = platformdirs.user_cache_path("clinfer")
        if folder.parts[0] != "~":
            return folder.absolute()
    if sys.platform != "win32":
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"clinfer-{os.geteuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            # The cache holds code that will be run, and anybody could have made this folder first.
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                return folder
    return Path(os.devnull, "clinfer").absolute()
