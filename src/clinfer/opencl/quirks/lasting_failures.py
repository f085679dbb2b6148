"""Checking only the last of the commands of a run.

OpenCL leaves open what follows a failed command. On NVIDIA's driver, as in CUDA, a kernel's failure ends its context,
so the commands after it fail too. There, an event that is kept adds a quarter to the cost of a launch. This has no
check, since one would end the context.
"""

from clinfer.opencl.quirks.quirk import Quirk

LASTING_FAILURES = Quirk(
    "lasting-failures",
    "only the last of the commands of a run is checked for failure",
    concerns=lambda device: not device.is_pocl and device.compute_capability is not None,
    tried_on=("580",),
    only_where_tried=False,
    check=None,
)
