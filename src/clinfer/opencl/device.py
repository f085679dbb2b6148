"""Finding OpenCL devices and choosing one."""

import functools
import re
import sys
import threading
from dataclasses import dataclass, field
from typing import Literal

from clinfer.errors import DeviceError, OptionError
from clinfer.opencl import icd
from clinfer.opencl.bindings import cl
from clinfer.opencl.builder import build_calls
from clinfer.opencl.driver import Handle, calls
from clinfer.opencl.quirks.pocl_cpu import ARM_FEATURES, AVX512, cpu_flags
from clinfer.opencl.signals import begin_shielded, shielded

Kind = Literal["gpu", "cpu", "accelerator"]

_INSTALL_ADVICE = {
    "linux": "install your GPU's driver (NVIDIA's, rocm-opencl-runtime, intel-opencl-icd or mesa-opencl-icd, which "
    "needs RUSTICL_ENABLE set) or, for the CPU, PoCL (`apt install pocl-opencl-icd`, `dnf install pocl`)",
    "darwin": "macOS has its own, but not in most virtual machines; for the CPU, install pocl and pyopencl "
    "from conda-forge",
    "win32": "install your GPU's current graphics driver or, for the CPU, Intel's CPU Runtime for OpenCL Applications",
}
INSTALL_ADVICE = _INSTALL_ADVICE.get(sys.platform, _INSTALL_ADVICE["linux"])
_POCL = "Portable Computing Language"
_USEFUL_FLAGS = AVX512 | {"avx2", "f16c", "avx512_vnni", "avx512_bf16", "avx512_vp2intersect", "sse4a", *ARM_FEATURES}
_starting = threading.Lock()


@dataclass(frozen=True)
class Device:
    """One device as one driver presents it. Sizes are in bytes."""

    index: int
    name: str
    vendor: str
    kind: Kind
    platform: str
    platform_version: str
    driver_version: str
    compute_units: int
    max_group_size: int
    max_item_sizes: tuple[int, ...]
    local_memory: int
    global_memory: int
    max_allocation: int
    alignment: int
    """What the offset of a buffer's view must be a multiple of."""
    vector_width: int
    """Floats in a native vector."""
    extensions: frozenset[str] = field(repr=False)
    compute_capability: tuple[int, int] | None
    shares_host_memory: bool
    max_image_size: tuple[int, int] | None
    """Width and height of the largest 2D image, or None on a device without images."""
    handle: Handle = field(default=None, repr=False, compare=False)
    correctly_rounded_division: bool = False
    """Whether a build may ask for correctly rounded division and square roots of floats."""
    max_parameter_size: int = 1024
    """Of all the arguments of one kernel."""
    vendor_id: int = 0
    """Mostly the maker's number on the PCI bus. Arm's driver gives the GPU's own, and some give 0."""
    longs: bool = True
    """Whether it has 64-bit integers, which the embedded profile may lack."""
    dedicated_local_memory: bool = True
    """Whether local memory is said to be apart from global memory."""
    fused_multiply_add: bool = True
    """Whether it is said to multiply and add floats with one rounding."""
    cpu_flags: tuple[str, ...] = ()
    """For PoCL's CPU device, those of the processor's instruction sets that kernels can ask for."""

    @property
    def identity(self) -> str:
        """What tuning results depend on. It survives a driver update unless that renames the device."""
        return f"{self.vendor} | {self.name} | {self.compute_units} units"

    @property
    def is_pocl(self) -> bool:
        return self.platform == _POCL

    @property
    def is_simulator(self) -> bool:
        return self.platform == "Oclgrind"

    def supports(self, extension: str) -> bool:
        return extension in self.extensions

    def __str__(self) -> str:
        return f"{self.name} ({self.platform} {self.driver_version})"


def devices() -> list[Device]:
    """Every device of every installed driver; empty where there is no driver."""
    found: dict[tuple[object, ...], Device] = {}
    with calls:
        _start_drivers()
        for platform in _or_nothing(cl.get_platforms):
            for position, handle in enumerate(_or_nothing(platform.get_devices)):
                # A driver registered twice repeats its devices. Twin cards differ in their position.
                key = (platform.name, platform.version, position, handle.name)
                if key not in found and handle.available:
                    found[key] = describe(handle, len(found))
    return list(found.values())


def select_device(spec: str | int | Device = "auto") -> Device:
    """The best device that fits "auto", "gpu", "cpu", an index, or part of a device's, vendor's or driver's name.

    The path of a driver's library picks that driver's best device, whether or not an ICD file names it.
    """
    if isinstance(spec, Device):
        return spec
    return max(_devices_of(str(spec)), key=_merit) if icd.names_library(spec) else choose(devices(), spec)


def platforms() -> list[tuple[str, str]]:
    """The name and version of each platform that the loader found, with or without devices."""
    with calls:
        _start_drivers()
        return list(dict.fromkeys((each.name.strip(), each.version.strip()) for each in _or_nothing(cl.get_platforms)))


@functools.cache
def _start_drivers() -> None:
    """A driver starts when it is first asked for its devices, and that is when it may take the signals."""
    shielded(_ask_for_devices)


def start_drivers_ahead(spec: object) -> None:
    """On a thread, for a caller that will select this device after other work. Loading PoCL takes 15 to 25 ms."""
    # The loader looks for drivers only once, so a library that is named must be added first.
    if isinstance(spec, str | int) and not icd.names_library(spec) and not calls._started:
        with calls:
            build_calls()
            begin_shielded(_ask_for_devices)


def _ask_for_devices() -> None:
    with _starting:  # PoCL shows no devices to a second thread meanwhile.
        for platform in build_calls().platforms():
            build_calls().devices(platform)


def _devices_of(library: str) -> list[Device]:
    with calls:
        offered = {(each.name, each.version) for each in icd.driver_platforms(library)}
    icd.add_to_loader(library)
    if found := [device for device in devices() if (device.platform, device.platform_version) in offered]:
        return found
    if offered - set(platforms()):
        raise DeviceError(
            f"the OpenCL loader has not taken {library}. It looks for drivers only once: name the library before any "
            f"other use of OpenCL, or start the program with {icd.EXTRA_LIBRARIES}={library}"
        )
    raise DeviceError(f"{library} has no device: `clinfer doctor --library {library}` may tell why")


def choose(available: list[Device], spec: str | int) -> Device:
    if not available:
        raise DeviceError(f"no OpenCL driver was found: {INSTALL_ADVICE}. `clinfer doctor` looks for other causes")
    wanted = str(spec).strip().lower()
    if re.fullmatch(r"-?[0-9]+", wanted):
        fitting = [device for device in available if device.index == int(wanted)]
    elif wanted in ("auto", "gpu", "cpu"):
        fitting = [device for device in available if wanted in ("auto", device.kind) and not device.is_simulator]
    else:
        fitting = [device for device in available if wanted and wanted in f"{device} {device.vendor}".lower()]
    if not fitting:
        listing = "; ".join(f"{device.index}: {device}, {device.kind}" for device in available)
        raise DeviceError(
            f"no OpenCL device fits {spec!r}. The devices are {listing}. `clinfer doctor` looks for missing ones"
        )
    return max(fitting, key=_merit)


def with_threads(device: Device, threads: int | None) -> Device:
    """The part of a CPU device that uses at most `threads` threads."""
    if threads is not None and (not isinstance(threads, int) or threads < 0):
        raise OptionError(f"threads is a whole number, or 0 for all, not {threads!r}")
    if not threads:
        return device
    if device.kind != "cpu":
        raise OptionError(f"threads applies to CPU devices, and {device} is none")
    if threads >= device.compute_units:
        return device
    with calls:
        if cl.device_partition_property.EQUALLY not in device.handle.partition_properties:
            raise OptionError(f"{device} cannot be limited to {threads} threads: its driver has no sub-devices")
        return describe(_sub_device(device.handle, threads), device.index)


@functools.cache
def _sub_device(whole: Handle, threads: int) -> Handle:
    # Made once, since PoCL keeps some kilobytes of each one that is released.
    return whole.create_sub_devices([cl.device_partition_property.EQUALLY, threads])[0]


def describe(handle: Handle, index: int) -> Device:
    extensions = frozenset(handle.extensions.split())
    kind = _kind(handle.type)
    is_pocl, capability = handle.platform.name.strip() == _POCL, None
    if "cl_nv_device_attribute_query" in extensions:
        capability = (handle.compute_capability_major_nv, handle.compute_capability_minor_nv)
    return Device(
        index=index,
        name=handle.name.strip(),
        vendor=handle.vendor.strip(),
        kind=kind,
        platform=handle.platform.name.strip(),
        platform_version=handle.platform.version.strip(),
        driver_version=handle.driver_version.strip(),
        compute_units=handle.max_compute_units,
        max_group_size=handle.max_work_group_size,
        max_item_sizes=tuple(handle.max_work_item_sizes),
        local_memory=handle.local_mem_size,
        global_memory=handle.global_mem_size,
        max_allocation=handle.max_mem_alloc_size,
        alignment=handle.mem_base_addr_align // 8,
        vector_width=max(1, handle.native_vector_width_float),
        extensions=extensions,
        compute_capability=capability,
        shares_host_memory=kind == "cpu" or bool(_or_nothing(lambda: handle.host_unified_memory)),
        max_image_size=(handle.image2d_max_width, handle.image2d_max_height) if handle.image_support else None,
        handle=handle,
        correctly_rounded_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        max_parameter_size=handle.max_parameter_size,
        vendor_id=handle.vendor_id,
        cpu_flags=tuple(sorted(cpu_flags() & _USEFUL_FLAGS)) if kind == "cpu" and is_pocl else (),
        longs=handle.profile.strip() == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        dedicated_local_memory=handle.local_mem_type == cl.device_local_mem_type.LOCAL,
        fused_multiply_add=bool(handle.single_fp_config & cl.device_fp_config.FMA),
    )


def _kind(bits: int) -> Kind:
    # Oclgrind claims every type at once.
    if bits & cl.device_type.CPU:
        return "cpu"
    return "gpu" if bits & cl.device_type.GPU else "accelerator"


def _merit(device: Device) -> tuple[object, ...]:
    if device.kind == "gpu":
        # PoCL can drive a GPU too, but the vendor's driver does it better.
        return (3, not device.shares_host_memory, not device.is_pocl, device.global_memory, device.compute_units)
    if device.kind == "cpu" and not device.is_simulator:
        version = [int(number) for number in re.findall(r"[0-9]+", device.driver_version)[:2]]
        return (2, device.is_pocl, version, device.compute_units)
    return (0 if device.is_simulator else 1, device.compute_units)


def _or_nothing(query: Handle) -> Handle:
    """Drivers answer "none" with an error, and one broken driver must not hide the others."""
    try:
        return query()
    except cl.Error:
        return []
