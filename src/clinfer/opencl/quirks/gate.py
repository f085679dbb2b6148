"""Decides which quirks are on."""

from typing import TYPE_CHECKING

from clinfer.errors import DeviceError
from clinfer.opencl.driver import calls
from clinfer.opencl.quirks import pocl_cpu

if TYPE_CHECKING:
    from clinfer.opencl.context import Context


def prepare_driver(context: "Context") -> None:
    """Turns on the quirk that a driver needs before it builds anything."""
    with calls:
        if pocl_cpu.is_unknown(context.device.handle) and not context.quirks:
            raise DeviceError(f"{context.device} does not know this CPU, and builds nothing without quirks")
        pocl_cpu.name_unknown_cpu(context.device.handle)
