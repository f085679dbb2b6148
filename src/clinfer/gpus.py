"""GPUs by the numbers that CUDA, ONNX Runtime and Ray give them."""

from collections.abc import Sequence

from clinfer.errors import DeviceError
from clinfer.opencl import Device
from clinfer.opencl.device import choose


def best_drivers_gpus(available: Sequence[Device]) -> list[Device]:
    """Such numbers count one maker's cards, so an integrated GPU beside them, or a second driver, must not count."""
    gpus = [device for device in available if device.kind == "gpu"]
    platform = choose(gpus, "gpu").platform if gpus else None
    return [device for device in gpus if device.platform == platform]


def numbered_gpu(gpus: Sequence[Device], number: int | str) -> Device:
    if not str(number).isdecimal() or int(number) >= len(gpus):
        listing = "; ".join(f"{place}: {device}" for place, device in enumerate(gpus))
        raise DeviceError(f"there is no GPU {number}: OpenCL shows {listing or 'none, and `clinfer doctor` says why'}")
    return gpus[int(number)]
