"""The `mobile` family: GPUs whose local memory is no faster than the rest, and which read weights from images."""

from collections.abc import Callable
from dataclasses import replace

from clinfer.opencl import Context, Device
from clinfer.opencl.quirks.quirk import Quirk
from clinfer.targets.target import Target

_NAMES = ("mali", "adreno", "powervr", "immortalis", "vivante", "videocore", "v3d")
_FLUSH_PERIOD = 24


def recognises(device: Device, on: Callable[[Quirk], bool]) -> bool:
    return any(name in device.name.lower() for name in _NAMES)


def adapt(target: Target, context: Context, on: Callable[[Quirk], bool]) -> Target:
    image_types = frozenset(dtype.name for channels, dtype in context.image_formats() if channels == 4)
    return replace(target, image_types=image_types, chains=False, flush_period=_FLUSH_PERIOD)
