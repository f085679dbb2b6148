"""NVIDIA's assembly in kernels: tensor cores, asynchronous copies and shuffles."""

from functools import partial

import numpy as np

from clinfer.opencl.quirks.quirk import Quirk, run_probe

# Each thread's number goes through local memory to its neighbour, and gains a sum of sixteen products of ones.
_PROBE = r"""
__kernel __attribute__((reqd_work_group_size(32, 1, 1))) void probe(__global int* x) {
    __local int staged[32] __attribute__((aligned(128)));
    const int at = get_local_id(0);
    __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 4;\ncp.async.wait_all;"
        :: "r"((uint)(size_t)(staged + at)), "l"(x + at) : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    uint loaded, swapped;
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
        : "=r"(loaded) : "r"((uint)(size_t)(staged + at % 8 * 4)) : "memory");
    __asm__ volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(swapped) : "r"(loaded));
    float a = 0, b = 0, c = 0, d = 0;
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, {%0, %1, %2, %3};"
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "r"(0x3c003c00));
    x[at] = swapped + (int)a;
}
"""

INLINE_PTX = Quirk(
    "inline-ptx",
    "kernels use tensor cores and asynchronous copies through inline PTX",
    concerns=lambda device: not device.is_pocl and (device.compute_capability or (0, 0)) >= (8, 0),
    tried_on=("580",),
    only_where_tried=False,
    check=partial(run_probe, source=_PROBE, items=32, wanted=(np.arange(32) ^ 1) + 16),
)
