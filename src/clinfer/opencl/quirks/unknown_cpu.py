"""Writing a CPU's name into the embedded driver's memory. pocl_cpu.py does the writing, for compile workers too."""

from typing import TYPE_CHECKING

from clinfer.opencl.quirks import pocl_cpu
from clinfer.opencl.quirks.quirk import CheckFailed, Quirk

if TYPE_CHECKING:
    from clinfer.opencl.context import Context


def _check(context: "Context") -> None:
    found = pocl_cpu.name_in(context.device.handle).value
    if found not in (b"generic", pocl_cpu.stand_in(pocl_cpu.cpu_flags()).encode()):
        raise CheckFailed("the driver keeps the CPU's name elsewhere")


UNKNOWN_CPU = Quirk(
    "unknown-cpu",
    "writes the name of a CPU that it knows into the driver's memory",
    concerns=lambda device: device.is_pocl and pocl_cpu.is_unknown(device.handle),
    tried_on=("3.0",),
    only_where_tried=True,
    check=_check,
)
