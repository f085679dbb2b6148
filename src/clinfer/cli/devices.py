"""`clinfer devices`."""

from clinfer import opencl
from clinfer.cli import spelling
from clinfer.cli.terminal import number, say, table, word
from clinfer.opencl.device import choose


def devices() -> None:
    """List the OpenCL devices, and mark the one that 'auto' picks."""
    found = opencl.devices()
    # "auto" never picks a simulator. With no device at all, its refusal says what to install.
    chosen = None if found and all(device.is_simulator for device in found) else choose(found, "auto")
    rows = [
        (
            f"{'* ' if device is chosen else ''}{device.index}",
            device.kind,
            device.name,
            f"{device.platform} {device.driver_version}",
            str(device.compute_units),
            spelling.size(device.global_memory),
        )
        for device in found
    ]
    table([number("index"), word("kind"), "name", "driver", number("units"), number("memory")], rows)
    if chosen:
        say()
        say("* is what --device auto picks.")
