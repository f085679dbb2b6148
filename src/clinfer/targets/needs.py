"""What compiled executables need of a device, under names that a compiled file keeps for good.

A need is a truth that must hold, a number that must be reached, or names that must all be there.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from clinfer.executable import Executable, Weights
from clinfer.opencl import Device
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.unknown_cpu import UNKNOWN_CPU
from clinfer.opencl.quirks.wgmma import WGMMA
from clinfer.targets.instructions import built_ins, offered_built_ins
from clinfer.targets.mobile import costs_of
from clinfer.targets.mobile_costs import UNKNOWN
from clinfer.targets.target import Target

_EXTENSION = re.compile(r"#pragma OPENCL EXTENSION (\w+)")
_LOCAL_ARRAY = re.compile(r"^\s*__local u?([a-z]+)(\d*) \w+((?:\[\d+\])+)", re.MULTILINE)
_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}


def needs_of(executables: Iterable[Executable], target: Target) -> dict[str, Any]:
    """Of their kernels when launched singly, which is what chains fall back to."""
    executables = list(executables)
    kernels = {dispatch.kernel for each in executables for dispatch in each.dispatches()}
    weights: list[Weights] = [weights for each in executables for weights in each.kernel_weights().values()]
    images = [each.image for each in weights if each.image]
    has_assembly = any("__asm__" in each.source or "__builtin_ia32" in each.source for each in kernels)
    if not any(target.bfloat_dot in each.source for each in kernels):
        target = replace(target, bfloat_dot="")
    needs = {
        "extensions": sorted({name for each in kernels for name in _EXTENSION.findall(each.source)}),
        "work_group_size": max((each.group_size for each in kernels), default=0),
        "local_memory": max((_local_bytes(each.source) for each in kernels), default=0),
        "buffer_size": max((each.nbytes for each in weights), default=0),
        "image_types": sorted({dtype.name for *_, dtype in images}),
        "image_size": max((max(width, height) for width, height, _ in images), default=0),
        "images_over_buffers": any(each.images for each in kernels),
        "sound_mobile_kernels": target.mobile != UNKNOWN,
        "64_bit_integers": target.longs,
        "quirks": _quirks(target),
        "gpu_instructions": sorted({name for each in kernels for name in built_ins(each.source)}),
        "cpu_instructions": _instructions(target) if has_assembly or target.asks_for_avx512 else [],
        "functions_of_16_lanes": target.lanes == 16 and not target.narrow_library,
    }
    return {name: tuple(value) if isinstance(value, list) else value for name, value in needs.items() if value}


def lacking(needs: Mapping[str, Any], device: Device, target: Target, quirks: bool) -> Iterator[str]:
    """The needs that a device with this target does not meet, in words."""
    offers: dict[str, Any] = {
        "extensions": device.extensions,
        "work_group_size": target.max_group_size,
        "local_memory": max(target.local_memory, device.local_memory),
        "buffer_size": device.max_allocation,
        "image_types": target.image_types,
        "image_size": target.image_side,
        "images_over_buffers": target.buffer_images,
        # Those of a line of GPUs are plain OpenCL C, so only a trial that has failed speaks against them.
        "sound_mobile_kernels": target.family != "mobile" or target.mobile == costs_of(device),
        "64_bit_integers": target.longs,
        # Intel's runtime for CPUs is built on Clang too. It takes the extensions, though no assembly.
        "quirks": _quirks(target) + [CLANG_EXTENSIONS.name] * (quirks and _is_intel_cpu(device)),
        "gpu_instructions": offered_built_ins(target),
        "cpu_instructions": _instructions(target),
        # The name that the embedded driver is given for a CPU beyond its knowledge has the library's width.
        "functions_of_16_lanes": not target.narrow_library or UNKNOWN_CPU.concerns(device),
    }
    for name, need in needs.items():
        offer, words = offers.get(name), name.replace("_", " ")
        if isinstance(need, tuple) and isinstance(offer, list | frozenset):
            yield from (f"{each} ({words})" for each in need if each not in [*offer])
        elif type(need) is int and type(offer) is int:
            yield from [f"a {words} of {need:,} (it has {offer:,})"] * (need > offer)
        elif offer is not True:
            yield words


def _local_bytes(source: str) -> int:
    arrays = _LOCAL_ARRAY.findall(source)
    counts = (math.prod(map(int, re.findall(r"\d+", extents))) for *_, extents in arrays)
    return sum(_BYTES.get(kind, 8) * int(lanes or 1) * n for (kind, lanes, _), n in zip(arrays, counts, strict=True))


def _is_intel_cpu(device: Device) -> bool:
    return device.kind == "cpu" and device.platform.startswith("Intel")


def _quirks(target: Target) -> list[str]:
    used = {CLANG_EXTENSIONS: target.clang, INLINE_PTX: target.family == "nvidia", WGMMA: target.warp_groups}
    return [quirk.name for quirk, is_used in used.items() if is_used]


def _instructions(target: Target) -> list[str]:
    if not (target.cpu and target.clang):
        return []
    used = {"avx2": target.pair_product, "f16c": target.half_conversion, "avx512_vnni": target.byte_product}
    used |= {"avx512": target.lanes == 16, "asimddp": "sdot" in target.byte_dots, "i8mm": "smmla" in target.byte_dots}
    used |= {"avx512_bf16": target.bfloat_dot == "vdpbf16ps", "bf16": target.bfloat_dot == "bfdot"}
    return [name for name, is_used in used.items() if is_used]
