"""Turning source into programs by the cheapest way: memory, then the disk cache, then the driver's compiler."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import pyopencl as cl
from pyopencl import _cl

from clinfer.opencl.cache import ProgramCache
from clinfer.opencl.device import Device
from clinfer.opencl.driver import BuildError, Handle, calls
from clinfer.opencl.program import Program
from clinfer.opencl.resource import Resource
from clinfer.progress import Progress

_PROGRAMS_IN_MEMORY = 512


class Compiler:
    """The programs of one context."""

    def __init__(self, device: Device, cache: ProgramCache | None) -> None:
        self._device = device
        self._cache = cache
        self._programs: OrderedDict[str, Program] = OrderedDict()
        self._lock = threading.RLock()
        self.builds = 0

    def programs(
        self, context: Resource, sources: Sequence[str], options: str, progress: Progress, keep: bool
    ) -> list[Program]:
        keys = [ProgramCache.key(self._device, source, options) for source in sources]
        with calls, self._lock:
            found = {}
            missing = {}
            for key, source in dict(zip(keys, sources, strict=True)).items():
                if program := self._find(context, key, source, options):
                    found[key] = program
                else:
                    missing[key] = source
            for done, (key, source) in enumerate(missing.items()):
                progress("compiling", done, len(missing))
                handle = build(context.handle, self._device.handle, source, options)
                self.builds += 1
                found[key] = Program(handle, source, self._device.handle, context)
                if keep and self._cache:
                    self._cache.store({key: handle.get_info(cl.program_info.BINARIES)[0]})
            if missing:
                progress("compiling", len(missing), len(missing))
            for key, program in found.items():
                self._programs[key] = program
                self._programs.move_to_end(key)
            while len(self._programs) > _PROGRAMS_IN_MEMORY:
                self._programs.popitem(last=False)
        return [found[key] for key in keys]

    def forget(self) -> None:
        with self._lock:
            self._programs.clear()

    def _find(self, context: Resource, key: str, source: str, options: str) -> Program | None:
        if (program := self._programs.get(key)) and not program.released:
            return program
        if self._cache and (binary := self._cache.load(key)):
            try:
                handle = _cl._Program(context.handle, [self._device.handle], [binary])
                handle._build(options.encode(), [self._device.handle])
            except cl.Error:
                return None
            return Program(handle, source, self._device.handle, context)
        return None


def build(context: Handle, device: Handle, source: str, options: str) -> Handle:
    # pyopencl's Program would add a cache of its own, an include path, and Python warnings.
    program = _cl._Program(context, source)
    try:
        program._build(f"-w {options}".encode(), [device])
    except cl.Error as error:
        log = str(program.get_build_info(device, cl.program_build_info.LOG)).strip()
        raise BuildError("clBuildProgram", error.code, log) from None
    return program
