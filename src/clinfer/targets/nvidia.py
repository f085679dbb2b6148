"""The `nvidia` family: inline PTX for tensor cores and asynchronous copies, and chains as persistent kernels."""

from collections.abc import Callable
from dataclasses import replace

from clinfer.opencl import Device
from clinfer.opencl.quirks import large_local_memory
from clinfer.opencl.quirks.global_barrier import GLOBAL_BARRIER
from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.large_local_memory import LARGE_LOCAL_MEMORY
from clinfer.opencl.quirks.quirk import Quirk
from clinfer.opencl.quirks.wgmma import WGMMA
from clinfer.targets.capabilities import Core
from clinfer.targets.target import Target

HOPPER_PREFETCH = 16 << 20
"""A third of its L2 cache. Earlier GPUs lack the instruction that fetches a whole range."""
SHUFFLES = """
    static inline int shuffle_span(void) {
        return 32;
    }
    static inline int shuffled_word(int mine, int bits) {
        __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(mine) : "r"(bits));
        return mine;
    }"""
INTEGER_DOT = """
    static inline int dot_bytes(uint left, uint right, int sum) {
        __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
        return sum;
    }"""


def recognises(device: Device, on: Callable[[Quirk], bool]) -> bool:
    return on(INLINE_PTX)


def adapt(target: Target, device: Device, on: Callable[[Quirk], bool]) -> Target:
    if on(LARGE_LOCAL_MEMORY):
        target = replace(target, local_memory=large_local_memory.NBYTES, core=Core(local_memory=225 << 10))
    return replace(
        target,
        warp_groups=on(WGMMA),
        sub_groups=SHUFFLES,
        integer_dot=INTEGER_DOT,
        chains=target.chains and on(GLOBAL_BARRIER),
        prefetch_bytes=HOPPER_PREFETCH * (device.compute_capability == (9, 0)),
    )
