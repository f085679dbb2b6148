"""A process that compiles for PoCL: pairs of source and options in, binaries out, empty for a failure."""

import marshal
import os
import runpy
import sys
from typing import Any

import pyopencl as cl
from pyopencl import _cl


def serve(platform_version: str, device_name: str) -> None:
    # Whatever the driver prints must not land among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    platform = next(platform for platform in cl.get_platforms() if platform.version.strip() == platform_version)
    device = next(device for device in platform.get_devices() if device.name.strip() == device_name)
    runpy.run_path(os.path.join(os.path.dirname(__file__), "quirks", "pocl_cpu.py"))["name_unknown_cpu"](device)
    context = cl.Context([device])
    while True:
        try:
            source, options = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            program: Any = _cl._Program(context, source)
            program._build(options.encode())
            binary = program.get_info(cl.program_info.BINARIES)[0]
        except cl.Error:
            binary = b""
        marshal.dump(binary, answers)
        answers.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
