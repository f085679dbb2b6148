"""`clinfer devices`."""

from dataclasses import fields
from typing import Any

from clinfer import opencl
from clinfer.cli import spelling
from clinfer.cli.options import AsJson
from clinfer.cli.terminal import number, print_json, say, table, word
from clinfer.opencl.device import choose


def devices(to_json: AsJson = False) -> None:
    """List the OpenCL devices, and mark the one that 'auto' picks."""
    found = opencl.devices()
    # "auto" never picks a simulator. With no device at all, its refusal says what to install.
    chosen = None if found and all(device.is_simulator for device in found) else choose(found, "auto")
    if to_json:
        print_json({"auto": chosen.index if chosen else None, "devices": [_facts(device) for device in found]})
        return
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


def _facts(device: opencl.Device) -> dict[str, Any]:
    facts = {field.name: getattr(device, field.name) for field in fields(device) if field.name != "handle"}
    return facts | {"extensions": sorted(device.extensions)}
