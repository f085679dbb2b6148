"""Making programs from source and from binaries, in this process."""

import ctypes
import functools
import sys
from collections.abc import Callable, Generator
from typing import NamedTuple

from clinfer.opencl import loader
from clinfer.opencl.bindings import adopt_program
from clinfer.opencl.build_calls import BuildCalls, CallFailed
from clinfer.opencl.driver import BuildError, Handle, OpenCLError
from clinfer.opencl.program import Program
from clinfer.opencl.resource import Resource
from clinfer.opencl.signals import shielded
from clinfer.retargeting import MARK, retargeted


class Built(NamedTuple):
    """A new program, with its binary: None if that is still to be fetched, empty if there is none."""

    key: str
    program: Program
    binary: bytes | None


@functools.cache
def build_calls() -> BuildCalls:
    """Of the loader that pyopencl uses."""
    if sys.platform == "win32":
        return BuildCalls("OpenCL")
    return BuildCalls(loader.file_of(ctypes.cast(loader.function("clBuildProgram"), ctypes.c_void_p).value or 0))


def build_error(call: str, code: int, log: str) -> OpenCLError:
    return (BuildError if call == "clBuildProgram" else OpenCLError)(call, code, log)


class ProgramBuilder:
    """A builder of programs for one device, given as its pyopencl object. Other Python threads go on meanwhile."""

    def __init__(self, device: Handle) -> None:
        self._handle = device

    def compile(self, context: Resource, sources: dict[str, str], options: str) -> Generator[Built, None, None]:
        """A program for each key of `sources`, as they get ready."""
        for key, source in sources.items():
            try:
                built = shielded(functools.partial(self._compiled, context, key, source, options))
            except CallFailed as failure:
                raise build_error(*failure.args) from None
            yield built

    def _compiled(self, context: Resource, key: str, source: str, options: str) -> Built:
        program = self._program(build_calls().from_source, context, source, source, options)
        if MARK not in source:
            return Built(key, program, None)
        with program:
            ptx = retargeted(build_calls().binary(program._bare.int_ptr, self._handle.int_ptr))
        return Built(key, self._program(build_calls().from_binary, context, ptx, source, options), ptx)

    def begin(self, source: str, options: str) -> None:
        """Word that this short source will soon be compiled, for a builder that can start on it elsewhere."""

    def load(self, context: Resource, binary: bytes, source: str, options: str) -> Program | None:
        """None if the driver refuses the binary."""
        try:
            return self._program(build_calls().from_binary, context, binary, source, options)
        except CallFailed:
            return None

    def binary(self, program: Program) -> bytes:
        """Of a program that was built from source in this process. Empty if the driver has none."""
        handle = program._bare
        try:
            return shielded(lambda: build_calls().binary(handle.int_ptr, self._handle.int_ptr))
        except CallFailed:
            return b""

    def _program(
        self, build: Callable[..., int], context: Resource, code: str | bytes, source: str, options: str
    ) -> Program:
        handle = context.handle  # Alive until the build ends, even if its caller is interrupted and closes the context.
        address = build(handle.int_ptr, self._handle.int_ptr, code, options)
        return Program(adopt_program(address, False), source, self._handle, context)
