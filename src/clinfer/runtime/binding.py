"""Generated code into a launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clinfer.kernels import KernelCode
from clinfer.opencl import Buffer, Device, Image, Launch, Program


def build_options(device: Device) -> str:
    """NVIDIA divides approximately unless told otherwise, which would move values across rounding steps."""
    return "-cl-fp32-correctly-rounded-divide-sqrt" if device.compute_capability else ""


class Place(NamedTuple):
    """Where a kernel's input or output lies. Weights have a buffer or image to themselves, and no `start`."""

    memory: Buffer | Image
    start: int | None = None
    """In elements. Sub-buffers would be neater, but overlapping ones triple the cost of a launch on NVIDIA."""


def bind(program: Program, code: KernelCode, places: Sequence[Place], fault: Buffer, number: int) -> Launch:
    """A kernel that meets an index out of range writes `number` to `fault`."""
    starts = (np.int64(place.start) for place in places if place.start is not None)
    reporting = (fault, np.int32(number)) if code.checks_indices else ()
    kernel = program.kernel(code.name).bind(*(place.memory for place in places), *starts, *reporting, *code.scalars)
    return Launch(kernel, code.groups, code.group_size)
