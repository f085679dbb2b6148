"""What a Linux system's files say about its drivers, without loading any. `root` is where "/" is."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from clinfer.opencl import icd

_LIBRARY_FOLDERS = (
    *("usr/lib", "usr/lib64", "usr/lib/*-linux-gnu*", "usr/local/lib", "usr/lib/wsl/lib", "usr/local/nvidia/lib64"),
    *("opt/rocm/lib", "opt/amdgpu-pro/lib/*", "opt/intel/oneapi/compiler/latest/lib", "vendor/lib64"),
)
_VENDOR_LIBRARIES = {
    "nvidia": ("libnvidia-opencl.so.1",),
    "amd": ("libamdocl64.so*",),
    "intel": ("intel-opencl/libigdrcl.so",),
    "intel-cpu": ("libintelocl.so",),
    "rusticl": ("libRusticlOpenCL.so.1",),
    "mali": ("libMaliOpenCL.so*", "libmali.so*", "libmali-*.so", "egl/libGLES_mali.so"),
    "adreno": ("libOpenCL_adreno.so*",),
    "powervr": ("libPVROCL.so*",),
    "pocl": ("libpocl.so.2",),
}
_DEVICE_NODES = ("dev/dri/renderD*", "dev/kfd", "dev/mali[0-9]", "dev/kgsl-3d0", "dev/nvidiactl", "dev/nvidia[0-9]*")
_MESA_DRIVERS = {
    **{"amdgpu": "radeonsi", "i915": "iris", "xe": "iris", "msm": "freedreno", "msm_dpu": "freedreno"},
    **{"panfrost": "panfrost", "panthor": "panfrost", "nouveau": "nouveau", "asahi": "asahi", "v3d": "v3d"},
}
"""By the name of the kernel's driver."""


class Registration(NamedTuple):
    """A library, and the ICD file or the variable that names it."""

    library: str
    source: str


def vendors_folder(root: Path) -> Path:
    """Where the loader looks for ICD files. OCL_ICD_VENDORS may name one such file, or one library, instead."""
    return Path(os.environ.get("OCL_ICD_VENDORS") or _default_folder(root))


def _default_folder(root: Path) -> Path:
    return Path(os.environ.get("OPENCL_VENDOR_PATH") or root / "etc/OpenCL/vendors")


def registrations(root: Path) -> list[Registration]:
    """As the ocl-icd in the pyopencl wheel reads them. An unreadable file names the library ""."""
    found = [Registration(library, icd.EXTRA_LIBRARIES) for library in icd.extra_libraries()]
    folder = vendors_folder(root)
    if folder.suffix == ".icd":
        files = [folder if folder.is_file() else _default_folder(root) / folder]
    elif os.environ.get("OCL_ICD_VENDORS") and not folder.is_dir():
        return [*found, Registration(str(folder), "OCL_ICD_VENDORS")]
    else:
        files = sorted(folder.glob("*.icd"))
        if (wheel := find_spec("pyopencl")) and wheel.origin:
            files += sorted(Path(wheel.origin).with_name(".libs").glob("*.icd"))
    return found + [Registration(_named_in(file), str(file)) for file in files]


def _named_in(file: Path) -> str:
    try:
        # A loader drops the last line break and nothing else, so a stray space or carriage return is part of the name.
        library = os.fsdecode(file.read_bytes().removesuffix(b"\n"))
    except OSError:
        return ""
    beside = file.parent / library
    return str(beside) if file.parent.name == ".libs" and os.path.isfile(beside) else library


def vendor_libraries(root: Path) -> dict[str, Path]:
    """One for each vendor whose driver is installed."""
    folders = [Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if each]
    folders += [folder for pattern in _LIBRARY_FOLDERS for folder in sorted(root.glob(pattern))]
    found: dict[str, Path] = {}
    for vendor, patterns in _VENDOR_LIBRARIES.items():
        for path in (path for pattern in patterns for folder in folders for path in sorted(folder.glob(pattern))):
            found.setdefault(vendor, path)
    return found


def forbidden_nodes(root: Path) -> Iterator[tuple[Path, str]]:
    """The GPUs' device files that this user may not use, each with the command that would allow it."""
    for node in (node for pattern in _DEVICE_NODES for node in sorted(root.glob(pattern))):
        if not os.access(node, os.R_OK | os.W_OK):
            status, group = node.stat(), None
            with suppress(KeyError):
                group = node.group()
            if status.st_gid and status.st_mode & 0o060 == 0o060:
                joining = f"sudo usermod -aG {shlex.quote(group)} $USER, then log in again; " if group else ""
                yield node, f"{joining}start a container with --group-add {status.st_gid}"
            else:
                rule = f'KERNEL=="{node.name}", GROUP="video", MODE="0660"'
                yield node, f"join the group video, and add the udev rule {rule}"


def mesa_drivers(root: Path) -> list[str]:
    """The values of RUSTICL_ENABLE that suit this machine's GPUs."""
    in_kernel = (link.resolve().name for link in sorted(root.glob("sys/class/drm/renderD*/device/driver")))
    return list(dict.fromkeys(_MESA_DRIVERS[name] for name in in_kernel if name in _MESA_DRIVERS))
