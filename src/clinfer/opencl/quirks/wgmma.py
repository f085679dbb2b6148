"""Hopper's matrix instruction for four warps at once, which is reached by retargeting a program's PTX."""

from functools import partial

import numpy as np

from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.opencl.quirks.large_local_memory import LARGE_LOCAL_MEMORY
from clinfer.opencl.quirks.quirk import Quirk, run_probe
from clinfer.retargeting import MARK

# Each row of a swizzled tile starts with its number. The left operand is eight of every ten rows from the third on, as
# a window over a patch of pixels is, and the right one is rows 0 to 7.
_PROBE = rf"""
__kernel __attribute__((reqd_work_group_size(128, 1, 1))) void probe(__global int* x) {{
    __local ushort memory[8 * 1024] __attribute__((aligned(128)));
    __local ushort* const tile = memory + (-(uint)(size_t)memory & 1023) / 2;
    const int at = get_local_id(0);
    #pragma nounroll
    for (int i = at; i < 88 * 64; i += 128)
        vstore_half(i % 64 == i / 64 % 8 * 8 ? i / 64 : 0.0f, i, (__local half*)tile);
    __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    const ulong start = 1ul << 62 | (uint)(size_t)tile >> 4 & 0x3fff;
    float a = 0, b = 0, c = 0, d = 0;
    __asm__ volatile("{MARK}wgmma.fence.sync.aligned; "
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%0, %1, %2, %3}}, %4, %5, 1, 1, 1, 0, 0; "
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(start + 3 * 8 + (80ul << 32)), "l"(start + (64ul << 32)) : "memory");
    x[at] = b;
}}
"""
_ITEM = np.arange(128)

WGMMA = Quirk(
    "wgmma",
    "products use Hopper's wgmma, for which each program's PTX is built a second time for sm_90a",
    concerns=LARGE_LOCAL_MEMORY.concerns,
    tried_on=("580",),
    only_where_tried=False,
    check=partial(
        run_probe, source=_PROBE, items=128, wanted=(3 + _ITEM // 32 * 20 + _ITEM % 32 // 4) * (_ITEM % 4 * 2 + 1)
    ),
    needs=(INLINE_PTX, LARGE_GROUPS, LARGE_LOCAL_MEMORY),
)
