"""More local memory than Hopper reports, which is 48 KiB. It serves arrays declared in a kernel, not arguments."""

from functools import partial

from clinfer.opencl.quirks.quirk import Quirk, run_probe

NBYTES = 208 << 10

# The array is filled, and each thread reads what another wrote, from its first row to its last.
_ROWS = NBYTES // (32 * 4)
_PROBE = f"""
__kernel __attribute__((reqd_work_group_size(32, 1, 1))) void probe(__global int* x) {{
    __local int rows[{_ROWS}][32];
    const int at = get_local_id(0);
    #pragma nounroll
    for (int row = 0; row < {_ROWS}; row++) rows[row][at] = row;
    barrier(CLK_LOCAL_MEM_FENCE);
    x[at] = rows[x[at] * {_ROWS - 1} / 31][31 - at];
}}
"""

LARGE_LOCAL_MEMORY = Quirk(
    "large-local-memory",
    f"kernels declare up to {NBYTES >> 10} KiB of local memory",
    concerns=lambda device: not device.is_pocl and device.compute_capability == (9, 0),
    tried_on=("580",),
    only_where_tried=False,
    check=partial(run_probe, source=_PROBE, items=32, wanted=[at * (_ROWS - 1) // 31 for at in range(32)]),
)
