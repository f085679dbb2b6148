"""Execution providers. Whichever a program names, the model runs on the best OpenCL device."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clinfer.compat.onnxruntime.probe import devices
from clinfer.errors import OptionError
from clinfer.gpus import best_drivers_gpus, numbered_gpu
from clinfer.opencl import Device
from clinfer.opencl.device import choose

OPENCL, CUDA, CPU = "OpenCLExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
_FOR_GPUS = tuple(f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "MIGraphX", "ROCM", "Dml", "WebGpu"))

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any]]
Requests = dict[str, dict[str, Any]]
"""The options of each provider that a program named."""

log = logging.getLogger("clinfer")


def get_available_providers() -> list[str]:
    """CUDA's is among them beside an NVIDIA GPU, since programs that were written for it insist on that."""
    nvidia = any(device.compute_capability for device in devices())
    return [OPENCL, CUDA, CPU] if nvidia else [OPENCL, CPU]


def get_all_providers() -> list[str]:
    return [OPENCL, *_FOR_GPUS, CPU]


def get_device() -> str:
    return "GPU" if any(device.kind == "gpu" for device in devices()) else "CPU"


def requests_of(providers: Providers | None, options: ProviderOptions | None) -> Requests:
    entries: list[Any] = [providers] if isinstance(providers, str) else list(providers or ())
    if entries and options:
        if len(options) != len(entries):
            raise OptionError(f"there are {len(entries)} providers and {len(options)} provider_options")
        entries = list(zip(entries, options, strict=True))
    requests: Requests = {}
    for entry in entries:
        match entry:
            case str():
                requests.setdefault(entry, {})
            case (str() as name, Mapping() as given):
                requests.setdefault(name, dict(given))
            case _:
                raise OptionError(f"a provider is a name, or a name and a dict of options, not {entry!r}")
    return requests


def numbered_device(
    requests: Requests, options: Mapping[str, Any], listing: Callable[[], Sequence[Device]]
) -> Mapping[str, Any]:
    """`Session`'s options, with the GPU that a provider's `device_id` names if they name no device."""
    numbers = [given["device_id"] for name, given in requests.items() if name in _FOR_GPUS and "device_id" in given]
    if numbers and "device" not in options and (gpus := best_drivers_gpus(listing())):
        return {**options, "device": numbered_gpu(gpus, numbers[0])}
    return options


def expected_gpu(requests: Requests) -> Device | None:
    """The device that a GPU's provider will get, or None if no such provider is named."""
    if requests.keys().isdisjoint(_FOR_GPUS):
        return None
    return numbered_device(requests, {}, devices).get("device") or choose(devices(), "auto")


def in_use(requests: Requests, device: Device | None) -> dict[str, dict[str, str]]:
    """Programs look for their GPU provider here to see that they got a GPU, so it is listed only if they did."""
    for_gpus = {name: {"device_id": 0, **given} for name, given in requests.items() if name in _FOR_GPUS}
    if for_gpus and not (device and device.kind == "gpu"):
        log.warning(
            "%s asks for a GPU, but the model runs on %s. `clinfer doctor` says why a GPU is missing",
            next(iter(for_gpus)),
            device or "the host",
        )
        for_gpus = {}
    for name in requests:
        if not name.endswith("ExecutionProvider"):
            log.warning("%r is no provider, and its options are not used. clinfer's own is %r", name, OPENCL)
    listed = {**for_gpus, OPENCL: requests.get(OPENCL, {}), CPU: {}}
    return {name: {key: _text(value) for key, value in given.items()} for name, given in listed.items()}


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={_text(each).replace(',', ':')}" for name, each in value.items())
    if isinstance(value, list | tuple | set):
        return ",".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)
