"""Finds the loaders, drivers and devices, and tries each in a process of its own."""

from collections.abc import Callable, Sequence
from ctypes.util import find_library
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clinfer.diagnosis import installation, probes
from clinfer.diagnosis.isolation import ChildLost, Send, isolated
from clinfer.errors import DeviceError

NAMED = "--library"


@dataclass
class OpenCLLibrary:
    """A loader or a driver. `source` is what led to it, and `platforms` are pairs of name and version."""

    path: str
    source: str
    platforms: list[tuple[str, str]] = field(default_factory=list)
    failure: str | None = None
    lost: bool = False
    """Whether the failure was a crash or a hang."""


@dataclass
class TriedDevice:
    """A device, and how a small kernel fared on it."""

    facts: dict[str, Any]
    is_auto: bool
    failure: str | None
    quirks: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Checkup:
    """All that `clinfer doctor` found out about the loaders, drivers and devices."""

    versions: dict[str, str]
    loader: OpenCLLibrary
    system_loader: OpenCLLibrary | None
    drivers: list[OpenCLLibrary]
    unregistered: dict[str, OpenCLLibrary]
    """By vendor: installed drivers that nothing names to the loader."""
    devices: list[TriedDevice]

    @property
    def passed(self) -> bool:
        """Whether there are devices and all of them work, and each library that the user named has one."""
        working = {(each.facts["platform"], each.facts["platform_version"]) for each in self.devices}
        named = all(working.intersection(each.platforms) for each in self.drivers if each.source == NAMED)
        return bool(self.devices) and named and not any(each.failure for each in self.devices)


def check_up(libraries: Sequence[str], patience: float, root: Path, quirks: bool = True) -> Checkup:
    """`libraries` are drivers to add to those that the loader finds."""
    known = [*((library, NAMED) for library in libraries), *installation.registrations(root)]
    drivers = [_asked(probes.ask_driver, library, source, patience) for library, source in known]
    added = [each.path for each in drivers if each.source == NAMED and not each.failure]
    loader, devices = OpenCLLibrary("unknown", "pyopencl"), []
    try:
        answers = isolated(probes.ask_pyopencl, added, patience=patience)
        loader.path = next(answers)
        platforms, facts, auto = answers
        loader.platforms = [(name, version) for name, version in platforms]
        devices = [
            TriedDevice(each, each["index"] == auto, *_trial(added, each["index"], quirks, patience)) for each in facts
        ]
    except DeviceError as error:
        loader.failure, loader.lost = _told(error), True

    system = find_library("OpenCL") if "pyopencl" in loader.path else None
    system_loader = _asked(probes.ask_loader, system, "the system", patience) if system else None
    unregistered = {}
    registered = {_stem(each.path) for each in drivers if each.lost or not each.failure}
    offered = {platform for each in (loader, *drivers) for platform in each.platforms}
    for vendor, path in installation.vendor_libraries(root).items():
        if _stem(str(path)) not in registered:
            library = _asked(probes.ask_driver, str(path), "no ICD file", patience)
            if not offered.intersection(library.platforms):
                unregistered[vendor] = library
    return Checkup(probes.versions(), loader, system_loader, drivers, unregistered, devices)


def _stem(library: str) -> str:
    return Path(library).name.partition(".so")[0]


def _asked(probe: Callable[[Send, str], None], library: str, source: str, patience: float) -> OpenCLLibrary:
    if not library or "\0" in library:
        return OpenCLLibrary("", source, failure="the file is unreadable, or names no library")
    try:
        (platforms,) = isolated(probe, library, patience=patience)
    except DeviceError as error:
        return OpenCLLibrary(library, source, failure=_told(error), lost=isinstance(error, ChildLost))
    return OpenCLLibrary(library, source, list(dict.fromkeys((name, version) for name, version in platforms)))


def _trial(
    libraries: Sequence[str], index: int, quirks: bool, patience: float
) -> tuple[str | None, list[dict[str, Any]]]:
    """A device's failure, if any, and its quirks."""
    try:
        (states,) = isolated(probes.run_small_kernel, libraries, index, quirks, patience=patience)
    except DeviceError as error:
        return _told(error), []
    return None, states


def _told(error: DeviceError) -> str:
    last_lines = error.output.splitlines()[-3:] if isinstance(error, ChildLost) else []
    return f"{error}, after printing: {' | '.join(last_lines)}" if last_lines else str(error)
