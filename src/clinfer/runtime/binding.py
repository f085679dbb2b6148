"""Generated code into a launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clinfer.errors import DeviceError
from clinfer.kernels import KernelCode
from clinfer.opencl import Buffer, Device, Image, Launch, Program
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.runtime.refusals import GroupTooLarge


def build_options(device: Device) -> str:
    """GPUs divide approximately unless told otherwise, which would move values across rounding steps."""
    return "-cl-fp32-correctly-rounded-divide-sqrt" if device.correctly_rounded_division else ""


class Place(NamedTuple):
    """Where a kernel's input or output lies. Weights have a buffer or image to themselves, and no `start`."""

    memory: Buffer | Image
    start: int | None = None
    """In elements. Sub-buffers would be neater, but overlapping ones triple the cost of a launch on NVIDIA."""


def bind(
    device: Device, program: Program, code: KernelCode, places: Sequence[Place], fault: Buffer, number: int
) -> Launch:
    """A kernel that meets an index out of range writes `number` to `fault`."""
    if code.parameter_size > device.max_parameter_size:
        raise DeviceError(
            f"the kernel {code.name} has {code.parameter_size} bytes of arguments, "
            f"and {device} allows {device.max_parameter_size}"
        )
    starts = (np.int64(place.start) for place in places if place.start is not None)
    reporting = (fault, np.int32(number)) if code.checks_indices else ()
    kernel = program.kernel(code.name).bind(*(place.memory for place in places), *starts, *reporting, *code.scalars)
    # NVIDIA reports 256 for every kernel, and makes those that require more fit.
    if code.group_size[0] > 1 and not LARGE_GROUPS.concerns(device) and kernel.max_group_size < code.group_size[0]:
        raise GroupTooLarge(code.name, kernel.max_group_size)
    return Launch(kernel, code.groups, code.group_size)
