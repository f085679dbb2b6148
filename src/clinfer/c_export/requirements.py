"""What a compiled model needs of a device, in the terms that the runtime's device.h checks."""

from collections.abc import Sequence

from clinfer.c_export.text import boolean, literal
from clinfer.compiled.model import CompiledModel
from clinfer.errors import UnsupportedError
from clinfer.executable import Chain, Dispatch
from clinfer.executable.tables import IMAGE_ROW
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.pocl_cpu import AVX512
from clinfer.opencl.quirks.wgmma import WGMMA

_REPORTED_BY_NVIDIA = 48 << 10
"""Of local memory. Hopper has more."""
_IMAGE_TYPES = {"float16", "float32", "uint32"}
"""That the runtime makes. OpenCL demands them of any device with images."""


def requirements(compiled: CompiledModel, dispatches: Sequence[Dispatch], chains: Sequence[Chain]) -> list[str]:
    """The fields of `requirements`, each with its name."""
    needs = dict(compiled.needs)
    needs.pop("buffer_size", None)  # Allocating checks it.
    if _IMAGE_TYPES.issuperset(needs.get("image_types", ())):
        needs.pop("image_types", None)
    quirks, local_memory = set(needs.pop("quirks", ())), needs.pop("local_memory", 0)
    flags = [flag for each in needs.pop("cpu_instructions", ()) for flag in (AVX512 if each == "avx512" else [each])]
    is_nvidia, imaged = INLINE_PTX.name in quirks, any(each.kernel.images for each in dispatches)
    prefetches = any(row.prefetches for chain in chains for row in chain.rows)
    is_hopper = is_nvidia and (local_memory > _REPORTED_BY_NVIDIA or prefetches or WGMMA.name in quirks)
    tried = [*needs.pop("gpu_instructions", ()), *["images over buffers"] * needs.pop("images_over_buffers", imaged)]
    fields = {
        "compiled for": literal(compiled.device),
        "extensions": _words(needs.pop("extensions", ())),
        "CPU flags": _words(flags),
        "PoCL": boolean(CLANG_EXTENSIONS.name in quirks),
        "wide functions": boolean(needs.pop("functions_of_16_lanes", False)),
        "compute capability": 90 if is_hopper else 80 if is_nvidia else 0,
        "just that one": boolean(is_hopper),
        "tried there": literal(", ".join(tried)) if tried else "NULL",
        "64-bit integers": boolean(needs.pop("64_bit_integers", False)),
        "images over buffers": boolean(imaged),
        "work-group size": needs.pop("work_group_size", 1),
        "image size": max(needs.pop("image_size", 0), IMAGE_ROW * imaged),
        "local memory": local_memory,
    }
    if unknown := [*needs, *quirks - {CLANG_EXTENSIONS.name, INLINE_PTX.name, WGMMA.name}]:
        raise UnsupportedError(f"a C program cannot check that a device has {', '.join(unknown)}")
    return [f"/* {name} */ {value}" for name, value in fields.items()]


def _words(words: Sequence[str]) -> str:
    return literal("".join(f"{each} " for each in sorted(words)))
