"""All the quirks, and the one that must be on before a driver builds anything."""

from typing import TYPE_CHECKING

from clinfer.errors import DeviceError
from clinfer.opencl.driver import calls
from clinfer.opencl.quirks import pocl_cpu
from clinfer.opencl.quirks.arm_dot_products import ARM_DOT_PRODUCTS
from clinfer.opencl.quirks.buffer_images import BUFFER_IMAGES
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.command_buffers import COMMAND_BUFFERS
from clinfer.opencl.quirks.fixed_addresses import FIXED_ADDRESSES
from clinfer.opencl.quirks.global_barrier import GLOBAL_BARRIER
from clinfer.opencl.quirks.gpu_instructions import GPU_INSTRUCTIONS
from clinfer.opencl.quirks.in_process import IN_PROCESS
from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.opencl.quirks.large_local_memory import LARGE_LOCAL_MEMORY
from clinfer.opencl.quirks.lasting_failures import LASTING_FAILURES
from clinfer.opencl.quirks.pocl_bitcode import HIDDEN_BITCODE
from clinfer.opencl.quirks.pocl_parts import BUILDING_IN_PARTS
from clinfer.opencl.quirks.unknown_cpu import UNKNOWN_CPU
from clinfer.opencl.quirks.wgmma import WGMMA

if TYPE_CHECKING:
    from clinfer.opencl.context import Context

QUIRKS = (
    UNKNOWN_CPU,
    HIDDEN_BITCODE,
    BUILDING_IN_PARTS,
    CLANG_EXTENSIONS,
    ARM_DOT_PRODUCTS,
    IN_PROCESS,
    INLINE_PTX,
    LARGE_GROUPS,
    LARGE_LOCAL_MEMORY,
    WGMMA,
    GLOBAL_BARRIER,
    FIXED_ADDRESSES,
    LASTING_FAILURES,
    GPU_INSTRUCTIONS,
    BUFFER_IMAGES,
    COMMAND_BUFFERS,
)


def prepare_driver(context: "Context") -> None:
    """Names the CPU to a driver that does not know it. Where that is off no context opens, so no worker does it."""
    with calls:
        if UNKNOWN_CPU.is_on(context):
            pocl_cpu.name_unknown_cpu(context.device.handle)
        elif UNKNOWN_CPU.concerns(context.device):
            raise DeviceError(
                f"{context.device} builds nothing for this CPU without the quirk {UNKNOWN_CPU.name}, and "
                f"{UNKNOWN_CPU.obstacle(context)}. Install a newer PoCL (`apt install pocl-opencl-icd`)"
            )
