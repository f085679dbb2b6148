"""What the generator may assume of a device."""

import re

from clinfer.errors import OptionError
from clinfer.opencl import Context, Device
from clinfer.opencl.quirks import large_groups, large_local_memory
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.global_barrier import GLOBAL_BARRIER
from clinfer.opencl.quirks.in_process import IN_PROCESS
from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.opencl.quirks.large_local_memory import LARGE_LOCAL_MEMORY
from clinfer.opencl.quirks.pocl_cpu import AVX512, cpu_flags
from clinfer.opencl.quirks.quirk import Quirk
from clinfer.targets.target import FAMILIES, Target

_MOBILE_NAMES = ("mali", "adreno", "powervr", "immortalis", "vivante", "videocore", "v3d")


def target_for(context: Context, family: str | None = None, *, quirks: bool = True, chains: bool = True) -> Target:
    """Any family but NVIDIA's can be forced on any device. Here each quirk that shapes kernels is turned on."""

    def on(quirk: Quirk) -> bool:
        return quirks and quirk.is_on(context)

    device = context.device
    if family is not None and family not in FAMILIES:
        raise OptionError(f"there is no kernel family {family!r}: the names are {', '.join(FAMILIES)}")
    if family is None:
        mobile = any(name in device.name.lower() for name in _MOBILE_NAMES)
        family = "cpu" if device.kind == "cpu" else "mobile" if mobile else "nvidia" if on(INLINE_PTX) else "desktop"
    elif family == "nvidia" and not INLINE_PTX.concerns(device):
        raise OptionError(
            f"the 'nvidia' family needs NVIDIA's driver and compute capability 8.0 or later, not {device}"
        )
    elif family == "nvidia" and not on(INLINE_PTX):
        obstacle = INLINE_PTX.obstacle(context) if quirks else "quirks are switched off"
        raise OptionError(f"the 'nvidia' family needs the quirk {INLINE_PTX.name}, and {obstacle}")
    cpu = family == "cpu"
    # A compiled kernel's own limit can be lower still. Compiling then starts again under that.
    items = min(device.max_group_size, device.max_item_sizes[0], large_groups.ITEMS if on(LARGE_GROUPS) else 256)
    local_memory = device.local_memory if cpu else min(device.local_memory, 64 << 10)
    if family == "nvidia" and on(LARGE_LOCAL_MEMORY):
        local_memory = large_local_memory.NBYTES
    formats = context.image_formats() if family == "mobile" else set()
    clang = on(CLANG_EXTENSIONS)
    flags = cpu_flags() if clang else frozenset()
    narrow = device.is_pocl and _cpu_lanes(device) < device.vector_width
    # Later versions of PoCL overrule a function's request.
    asks_for_avx512 = cpu and narrow and flags >= AVX512 and re.match(r"3\.[01]\b", device.driver_version) is not None
    return Target(
        family=family,
        compute_units=device.compute_units,
        max_group_size=items,
        local_memory=local_memory,
        lanes=4 if not cpu else 16 if asks_for_avx512 else _cpu_lanes(device),
        narrow_library=narrow,
        asks_for_avx512=asks_for_avx512,
        pair_product=_pair_product(flags, device) if cpu else "",
        clang=clang,
        chains=chains and (on(IN_PROCESS) if cpu else family == "nvidia" and on(GLOBAL_BARRIER)),
        doubles="cl_khr_fp64" in device.extensions,
        half_arithmetic="cl_khr_fp16" in device.extensions,
        image_types=frozenset(dtype.name for channels, dtype in formats if channels == 4),
        image_side=min(device.max_image_size or (0, 0)),
        correctly_rounded_division=device.correctly_rounded_division,
        max_parameter_size=device.max_parameter_size,
    )


def _cpu_lanes(device: Device) -> int:
    """PoCL reports the CPU's width even when its LLVM does not know the CPU and compiles for AVX2. Its name tells."""
    compiles_wide = not device.is_pocl or re.search(r"-(\w+lake|\w+rapids|znver[4-9])\b", device.name)
    return min(max(device.vector_width, 4), 16 if compiles_wide else 8)


def _pair_product(flags: frozenset[str], device: Device) -> str:
    compiles_avx2 = "avx2" in flags and _cpu_lanes(device) >= 8
    return "" if not compiles_avx2 else "vpdpwssd" if flags >= AVX512 | {"avx512_vnni"} else "vpmaddwd"
