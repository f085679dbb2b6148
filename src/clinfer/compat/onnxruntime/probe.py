"""Questions for OpenCL, asked in a child process so that this one can still fork."""

import dataclasses
import functools
import logging
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from clinfer import opencl
from clinfer.diagnosis.isolation import ChildLost, Send, isolated
from clinfer.errors import Error
from clinfer.opencl import Device
from clinfer.opencl.driver import calls

T = TypeVar("T")

_PATIENCE = 300
"""Seconds. A driver may take long to wake many cards."""

log = logging.getLogger("clinfer")


def opencl_started() -> bool:
    return calls._started


def devices() -> list[Device]:
    """Every device, to be read but not opened."""
    return opencl.devices() if opencl_started() else _devices_in_child()


@functools.cache
def _devices_in_child() -> list[Device]:
    return in_child(_described_devices)


def _described_devices() -> list[Device]:
    return list(map(without_handle, opencl.devices()))


def without_handle(device: Device) -> Device:
    return dataclasses.replace(device, handle=None)


def in_child(function: Callable[[], T]) -> T:
    """What the function returns or raises in a child process, or in this one if no child can run it."""
    # In a frozen or embedding application, sys.executable is the application itself.
    if hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python"):
        return function()
    try:
        with tempfile.TemporaryDirectory(prefix="clinfer-") as folder:
            file = Path(folder, "call")
            file.write_bytes(pickle.dumps(function))
            list(isolated(_call, str(file), patience=_PATIENCE))
            outcome: T | Error = pickle.loads(file.read_bytes())
    except (ChildLost, OSError) as error:
        log.warning("starting OpenCL in this process, whose forks then cannot use it. A child process: %s", error)
        return function()
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _call(send: Send, name: str) -> None:
    """Replaces the function in the file with its outcome."""
    file = Path(name)
    try:
        outcome = pickle.loads(file.read_bytes())()
    except Error as error:
        outcome = error
    file.write_bytes(pickle.dumps(outcome))
