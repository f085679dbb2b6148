"""The smaller target to compile for, once a device has refused something."""

import re
from dataclasses import replace

from clinfer.compiler.assembly import WeightsTooLarge
from clinfer.errors import DeviceError
from clinfer.kernels import Target
from clinfer.opencl import BuildError
from clinfer.runtime.refusals import GroupTooLarge, LaunchRefused

LEAST_LOCAL_MEMORY = 8 << 10
LEAST_GROUP_SIZE = 32

_LOCAL_MEMORY = re.compile(r"(local|shared)[ _](mem|data)|\b(lds|slm)\b", re.IGNORECASE)
_REGISTERS = re.compile(r"register|\b[sv]gprs?\b|spill|scratch|stack (frame )?size|resources", re.IGNORECASE)


def smaller_target(target: Target, error: DeviceError) -> Target:
    """The same target if the error is not about a limit, or if nothing smaller is left to try."""
    if isinstance(error, GroupTooLarge):
        return replace(target, max_group_size=min(target.max_group_size, error.limit))
    if isinstance(error, WeightsTooLarge):
        return replace(target, max_weights=min(target.max_weights, error.nbytes - 1))
    if not lacks_resources(error):
        return target
    less = replace(target, local_memory=_halved(target.local_memory, LEAST_LOCAL_MEMORY))
    if _LOCAL_MEMORY.search(str(error)) and less != target:
        return less
    return replace(
        less, max_group_size=_halved(target.max_group_size, LEAST_GROUP_SIZE), max_tile=_halved(target.max_tile, 1)
    )


def lacks_resources(error: DeviceError) -> bool:
    """OpenCL has no code for a build that runs out of local memory or registers, so the log must tell."""
    if isinstance(error, BuildError):
        return bool(_LOCAL_MEMORY.search(str(error)) or _REGISTERS.search(str(error)))
    return isinstance(error, LaunchRefused)


def _halved(limit: int, least: int) -> int:
    return max(limit // 2, min(limit, least))
