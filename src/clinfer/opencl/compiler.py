"""Turning source into programs by the cheapest way: memory, then the disk cache, then the driver's compiler."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import pyopencl as cl
from pyopencl import _cl

from clinfer.opencl import pocl, pocl_cache
from clinfer.opencl.cache import ProgramCache
from clinfer.opencl.device import Device
from clinfer.opencl.driver import BuildError, Handle, calls
from clinfer.opencl.program import Program
from clinfer.opencl.resource import Resource
from clinfer.progress import Progress

_PROGRAMS_IN_MEMORY = 512


class Compiler:
    """The programs of one context.

    It uses pyopencl's bare `_Program`, since `Program` adds a cache of its own, an include path and Python warnings.
    """

    def __init__(self, device: Device, cache: ProgramCache | None) -> None:
        self.builds = 0
        self._device = device
        self._cache = cache
        self._programs: OrderedDict[str, Program] = OrderedDict()
        self._unsaved: set[str] = set()
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._linker_checked = False

    def programs(self, context: Resource, sources: Sequence[str], options: str, progress: Progress) -> list[Program]:
        options = f"-w {options}".strip()  # Compilers print their count of warnings straight to the terminal.
        keys = [ProgramCache.key(self._device, source, options) for source in sources]
        with calls, self._lock:
            if self._device.is_pocl and (new := len({key for key in keys if key not in self._programs})):
                pocl_cache.check_room(new)
            found, missing = {}, {}
            for key, source in dict(zip(keys, sources, strict=True)).items():
                if program := self._find(context, key, source, options):
                    found[key] = program
                else:
                    missing[key] = source
            if missing:
                progress("compiling", 0, len(missing))
                for done, (key, program) in enumerate(self._compile(context, missing, options), 1):
                    self.builds += 1
                    found[key] = self._remember(key, program)
                    progress("compiling", done, len(missing))
        return [found[key] for key in keys]

    @contextmanager
    def experimenting(self) -> Iterator[None]:
        before = getattr(self._thread, "experimenting", False)
        self._thread.experimenting = True
        try:
            yield
        finally:
            self._thread.experimenting = before

    def forget(self) -> None:
        with self._lock:
            self._programs.clear()
            self._unsaved.clear()

    def _find(self, context: Resource, key: str, source: str, options: str) -> Program | None:
        program = self._programs.get(key)
        if program is None or program.released:
            binary = self._cache.load(key) if self._cache else None
            program = self._from_binary(context, binary, source, options) if binary else None
        return self._remember(key, program) if program else None

    def _remember(self, key: str, program: Program) -> Program:
        self._programs[key] = program
        self._programs.move_to_end(key)
        if len(self._programs) > _PROGRAMS_IN_MEMORY:
            self._unsaved.discard(self._programs.popitem(last=False)[0])
        if key in self._unsaved and (cache := self._saving_to()):
            self._unsaved.remove(key)
            with suppress(cl.Error):  # On PoCL this compiles once more, which is why experiments go without.
                cache.store(key, self._binary(program.handle))
        return program

    def _saving_to(self) -> ProgramCache | None:
        return None if getattr(self._thread, "experimenting", False) else self._cache

    def _compile(self, context: Resource, sources: dict[str, str], options: str) -> Iterator[tuple[str, Program]]:
        if not self._linker_checked:
            pocl.check_linker(self._device)
            self._linker_checked = True
        left = dict(sources)
        cache = self._saving_to()
        with closing(pocl.compile_in_parallel(self._device, sources, options, saving=cache is not None)) as binaries:
            for key, binary in binaries:
                if program := self._from_binary(context, binary, sources[key], options):
                    if cache:
                        cache.store(key, binary)
                    else:
                        self._unsaved.add(key)
                    del left[key]
                    yield key, program
        for key, source in left.items():
            program = self._from_source(context, source, options)
            self._unsaved.add(key)
            yield key, program

    def _from_source(self, context: Resource, source: str, options: str) -> Program:
        device = self._device.handle
        handle = _cl._Program(context.handle, source)
        try:
            handle._build(options.encode(), [device])
        except cl.Error as error:
            log = str(handle.get_build_info(device, cl.program_build_info.LOG)).strip()
            raise BuildError("clBuildProgram", error.code, log) from None
        return Program(handle, source, device, context)

    def _from_binary(self, context: Resource, binary: bytes, source: str, options: str) -> Program | None:
        device = self._device.handle
        try:
            handle = _cl._Program(context.handle, [device], [binary])
            handle._build(options.encode(), [device])
        except cl.Error:
            return None
        return Program(handle, source, device, context)

    def _binary(self, program: Handle) -> bytes:
        binaries: list[bytes] = program.get_info(cl.program_info.BINARIES)
        if len(binaries) == 1:
            return binaries[0]
        # A borrowed context can span several devices.
        members = program.get_info(cl.program_info.DEVICES)
        return binaries[members.index(self._device.handle)] if self._device.handle in members else b""
