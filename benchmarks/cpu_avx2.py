"""cpu.py, with clinfer and its peers all held to AVX2 on a processor that has more. It needs gcc.

The driver must be a PoCL that can be told which CPU to compile for, such as Debian's.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import cpu
import peers
from harness import CATALOGUE

from clinfer.opencl import Context
from clinfer.targets.recognition import target_for


def start_peers_without_avx512() -> None:
    """Each asks the processor once, when it first runs a model."""
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # OpenVINO's own switch.
    models = {CATALOGUE[name].path(): CATALOGUE[name].feeds() for name in ("kws-int8", "mobilenetv2-qdq")}
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "hide.so"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", Path(__file__).with_name("hide_avx512.c"), "-o", library], check=True
        )
        hider = ctypes.CDLL(str(library))
    if hider.hide():
        sys.exit("this processor cannot make CPUID fault")
    for start, (path, feeds) in zip((peers.litert, peers.onnxruntime), models.items(), strict=True):
        start(path, feeds, 1)()
    hider.reveal()


def main() -> None:
    os.environ["POCL_KERNELLIB_NAME"] = "avx2"
    start_peers_without_avx512()
    with mock.patch("clinfer.opencl.device.cpu_flags", return_value=frozenset({"avx2", "f16c"})):
        with Context("cpu") as context:
            if target_for(context).lanes != 8:
                sys.exit(f"{context.device} does not compile for AVX2")
        cpu.main()


if __name__ == "__main__":
    main()
