"""Work-groups beyond a kernel's reported limit. NVIDIA reports 256 for each, and makes those that require more fit."""

from functools import partial

from clinfer.opencl.quirks.quirk import Quirk, run_probe

ITEMS = 512

_PROBE = f"""
__kernel __attribute__((reqd_work_group_size({ITEMS}, 1, 1))) void probe(__global int* x) {{
    const int opposite = x[{ITEMS - 1} - get_local_id(0)];
    barrier(CLK_GLOBAL_MEM_FENCE);
    x[get_local_id(0)] = opposite;
}}
"""

LARGE_GROUPS = Quirk(
    "large-groups",
    f"work-groups have up to {ITEMS} items, whatever limit a kernel reports",
    concerns=lambda device: not device.is_pocl and device.compute_capability is not None,
    tried_on=("580",),
    only_where_tried=False,
    check=partial(run_probe, source=_PROBE, items=ITEMS, wanted=range(ITEMS)[::-1]),
)
