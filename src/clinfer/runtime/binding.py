"""Generated code into a launch."""

from collections.abc import Sequence

import numpy as np

from clinfer.kernels import KernelCode
from clinfer.opencl import Buffer, Device, Launch, Program


def build_options(device: Device) -> str:
    """NVIDIA divides approximately unless told otherwise, which would move values across rounding steps."""
    return "-cl-fp32-correctly-rounded-divide-sqrt" if device.compute_capability else ""


def bind(program: Program, code: KernelCode, buffers: Sequence[Buffer], fault: Buffer, number: int) -> Launch:
    """A kernel that meets an index out of range writes `number` to `fault`."""
    reporting = (fault, np.int32(number)) if code.checks_indices else ()
    return Launch(program.kernel(code.name).bind(*buffers, *reporting, *code.scalars), code.groups, code.group_size)
