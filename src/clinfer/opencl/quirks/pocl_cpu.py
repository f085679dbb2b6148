"""The CPU that PoCL compiles for. Workers run this file by its path, so it imports nothing of clinfer's."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

AVX512 = frozenset({"avx512f", "avx512cd", "avx512vl", "avx512bw", "avx512dq"})
ARM_FEATURES = {"asimd": (16, 1), "asimddp": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
"""Each with its entry in Linux's auxiliary vector, and its bit there."""

_EMBEDDED = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_NAME_OFFSET = 0x280
"""Where that one build keeps `llvm_cpu` in its device."""
_STAND_INS = {"skylake-avx512": AVX512, "haswell": {"avx2", "fma", "bmi2"}, "sandybridge": {"avx"}, "x86-64": set()}


@functools.cache
def cpu_flags() -> frozenset[str]:
    if sys.platform == "linux" and os.uname().machine == "aarch64":
        entry = ctypes.CDLL(None).getauxval
        return frozenset(name for name, (number, bit) in ARM_FEATURES.items() if entry(number) >> bit & 1)
    try:
        found = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        return frozenset()
    return frozenset(found[1].split() if found else ())


def stand_in(flags: frozenset[str]) -> str:
    """The best CPU that LLVM 14 knows and whose code runs on one with these flags."""
    return next(name for name, needed in _STAND_INS.items() if flags.issuperset(needed))


def is_unknown(device: Any) -> bool:
    return bool(device.platform.version == _EMBEDDED and device.version.endswith("-generic"))


def name_in(device: Any) -> ctypes.c_char_p:
    return ctypes.c_char_p.from_address(device.int_ptr + _NAME_OFFSET)


def name_unknown_cpu(device: Any) -> None:
    """The embedded driver calls a CPU newer than itself, such as Zen 5, "generic", and then builds no program at all.

    It has no option for the name, so this corrects it in the driver's memory.
    """
    if not is_unknown(device):
        return
    for each in (device, *device.platform.get_devices()):  # A sub-device has a copy of its parent's fields.
        name = name_in(each)
        if name.value == b"generic":
            copy = ctypes.CDLL(None).strdup  # The driver owns the string.
            copy.restype = ctypes.c_void_p
            name.value = copy(stand_in(cpu_flags()).encode())
