"""A barrier across work-groups, which kernels/chains/persistent.py puts between the links of a chain.

It holds only while all the work-groups are resident, which another program can change at any time. So every barrier is
its own check: a work-group that waits in vain reports it, and the run is repeated as single launches.
"""

from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.opencl.quirks.quirk import Quirk

GLOBAL_BARRIER = Quirk(
    "global-barrier",
    "short kernels run as one launch, whose work-groups wait for each other",
    concerns=INLINE_PTX.concerns,
    tried_on=("580",),
    only_where_tried=False,
    check=None,
    needs=(INLINE_PTX, LARGE_GROUPS),
)
