"""The `cpu` family: wide vectors, no local memory, and chains that the host enters."""

import re
from collections.abc import Callable
from dataclasses import replace

from clinfer.opencl import Device
from clinfer.opencl.quirks.arm_dot_products import ARM_DOT_PRODUCTS
from clinfer.opencl.quirks.in_process import IN_PROCESS
from clinfer.opencl.quirks.pocl_cpu import AVX512
from clinfer.opencl.quirks.quirk import Quirk
from clinfer.targets.target import Target


def recognises(device: Device, on: Callable[[Quirk], bool]) -> bool:
    return device.kind == "cpu" and device.longs


def adapt(target: Target, device: Device, on: Callable[[Quirk], bool]) -> Target:
    flags = frozenset(device.cpu_flags if target.clang else ())
    # Later versions of PoCL overrule a function's request.
    asks = target.narrow_library and flags >= AVX512 and re.match(r"3\.[01]\b", device.driver_version) is not None
    arm = flags if on(ARM_DOT_PRODUCTS) else frozenset()
    return replace(
        target,
        local_memory=device.local_memory,
        lanes=16 if asks else lanes(device),
        asks_for_avx512=asks,
        pair_product=_pair_product(flags, device),
        multiplies_by_lane="asimd" in flags,
        byte_dots=tuple(name for name, flag in (("sdot", "asimddp"), ("smmla", "i8mm")) if flag in arm),
        bfloat_dot="bfdot"
        if "bf16" in arm
        else "vdpbf16ps" * (flags >= AVX512 | {"avx512_bf16"} and lanes(device) >= 8),
        halved_units={"avx512f", "sse4a"} <= flags and "avx512_vp2intersect" not in flags,  # Zen 4
        half_conversion="f16c" in flags and "avx2" in flags and lanes(device) >= 8,
        chains=target.chains and on(IN_PROCESS),
    )


def lanes(device: Device) -> int:
    """PoCL reports the CPU's width even when its LLVM does not know the CPU and compiles for AVX2. Its name tells."""
    compiles_wide = not device.is_pocl or re.search(r"-(\w+lake|\w+rapids|znver[4-9])\b", device.name)
    return min(max(device.vector_width, 4), 16 if compiles_wide else 8)


def _pair_product(flags: frozenset[str], device: Device) -> str:
    compiles_avx2 = "avx2" in flags and lanes(device) >= 8
    return "" if not compiles_avx2 else "vpdpwssd" if flags >= AVX512 | {"avx512_vnni"} else "vpmaddwd"
