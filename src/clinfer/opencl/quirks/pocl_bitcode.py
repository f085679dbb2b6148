"""Hiding the bitcode in PoCL's binaries, so that it cannot compile and link in this process at a first launch.

It then takes a kernel's variant for the launch if it has one, and the code for any work-group size if not.
"""

from clinfer.opencl import pocl_binary
from clinfer.opencl.quirks.quirk import Quirk

HIDDEN_BITCODE = Quirk(
    "hidden-bitcode",
    "renames the bitcode in the driver's binaries, so that no launch compiles",
    concerns=lambda device: device.is_pocl and device.kind == "cpu",
    tried_on=("3.0", "3.1", "6.0", "7.1"),
    only_where_tried=True,
    check=None,
)


def hide_bitcode(binary: bytes) -> bytes:
    """The binary itself, if it is not laid out as expected."""
    header, first = pocl_binary.ENTRY.match(binary), next(pocl_binary.files(binary), None)
    if not header or not first or first.name != pocl_binary.BITCODE:
        return binary
    # The workers' entry has the bitcode, so this binary needs another. No name of PoCL's own ends in Z.
    renamed = binary[: header.end("name") - 1] + b"Z" + binary[header.end("name") :]
    return renamed.replace(b"/program.bc", b"/program.no", 1)
