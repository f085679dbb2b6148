"""The usual troubles with drivers, and what to do about each."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clinfer.diagnosis import installation
from clinfer.diagnosis.checkup import NAMED, Checkup, OpenCLLibrary
from clinfer.opencl import pocl_cache
from clinfer.opencl.device import INSTALL_ADVICE


class Finding(NamedTuple):
    """A fault of the OpenCL installation, with its remedy."""

    kind: str
    trouble: str
    remedy: str


def findings(checkup: Checkup, root: Path) -> list[Finding]:
    found = [
        *_broken_drivers(checkup),
        *_unregistered_drivers(checkup, root),
        *_missed_drivers(checkup),
        *_drivers_without_devices(checkup, root),
        *_failed_devices(checkup),
    ]
    found += [
        Finding("permission", f"You may not read and write {node}, so its GPU is hidden.", f"To get access: {remedy}.")
        for node, remedy in installation.forbidden_nodes(root)
    ]
    if not checkup.devices and not checkup.loader.failure:
        found.append(Finding("no-device", "There is no OpenCL device.", f"To get one: {INSTALL_ADVICE}."))
    elif not found and not any(each.facts["kind"] == "gpu" for each in checkup.devices):
        found.append(Finding("no-gpu", "No driver offers a GPU.", f"For another device: {INSTALL_ADVICE}."))
    return found


def _broken_drivers(checkup: Checkup) -> Iterator[Finding]:
    for each in checkup.drivers:
        removal = f"remove {each.source}" if each.source.endswith(".icd") else f"take it out of {each.source}"
        if each.lost:
            remedy = f"Reinstall that driver, or {removal}. While the loader takes it, it stops every OpenCL program."
            yield Finding("driver-crash", f"The driver {each.path} {each.failure}.", remedy)
        elif each.failure and each.source == NAMED:
            yield Finding("bad-library", f"{each.failure}.", "Name the library that the vendor's ICD file would name.")
        elif each.failure:
            remedy = f"Install what is missing or correct the name; otherwise {removal}."
            yield Finding("bad-library", f"{each.source} is of no use: {each.failure}.", remedy)
    if checkup.loader.failure and not any(each.lost for each in checkup.drivers):
        remedy = "Find the driver at fault by setting OCL_ICD_VENDORS to one ICD file at a time, and reinstall it."
        yield Finding("driver-crash", f"Listing the devices {checkup.loader.failure}.", remedy)


def _unregistered_drivers(checkup: Checkup, root: Path) -> Iterator[Finding]:
    folder = installation.vendors_folder(root)
    for vendor, each in checkup.unregistered.items():
        trouble = f"{each.path} is installed, but no ICD file in {folder} names it."
        path, file = shlex.quote(each.path), shlex.quote(str(folder / f"{vendor}.icd"))
        if each.failure:
            remedy = f"An ICD file would not be enough: {each.failure}."
        elif os.environ.get("OCL_ICD_VENDORS"):
            remedy = f"Pass --device {path}, or unset OCL_ICD_VENDORS, which hides the system's ICD files."
        else:
            making = "" if folder.is_dir() else f"sudo mkdir -p {shlex.quote(str(folder))}; "
            remedy = f"Pass --device {path}, or register it for every program: {making}echo {path} | sudo tee {file}"
        yield Finding("no-icd-file", trouble, remedy)


def _missed_drivers(checkup: Checkup) -> Iterator[Finding]:
    if checkup.loader.failure:
        return
    taken = set(checkup.loader.platforms)
    system = checkup.system_loader or OpenCLLibrary("", "")
    for name, version in (platform for platform in system.platforms if platform not in taken):
        trouble = f"The system's loader finds {name} ({version}), and the one in the pyopencl wheel does not."
        remedy = (
            f"Start the program with LD_PRELOAD={system.path}, or build pyopencl against that loader: "
            "pip install --force-reinstall --no-deps --no-binary pyopencl pyopencl"
        )
        yield Finding("loader-misses-driver", trouble, remedy)
    for each in checkup.drivers:
        if set(each.platforms) - taken - set(system.platforms):
            remedy = "Run `clinfer devices` with OCL_ICD_DEBUG=7 to see the loader's reason."
            yield Finding("loader-misses-driver", f"{each.path} works alone, but the loader leaves it out.", remedy)


def _drivers_without_devices(checkup: Checkup, root: Path) -> Iterator[Finding]:
    if checkup.loader.failure:
        return
    occupied = {(each.facts["platform"], each.facts["platform_version"]) for each in checkup.devices}
    empty = [name for name, version in checkup.loader.platforms if (name, version) not in occupied]
    empty += [each.path for each in checkup.drivers if not each.platforms and not each.failure]
    for name in empty:
        if name == "rusticl":
            yield _hidden_by_rusticl(installation.mesa_drivers(root))
        else:
            remedy = (
                "If its hardware is here, check that the kernel's driver for it is loaded, and that a container "
                "is given the device (--gpus all, or --device /dev/dri)."
            )
            yield Finding("empty-driver", f"The driver {name} finds no device.", remedy)


def _hidden_by_rusticl(suitable: list[str]) -> Finding:
    trouble = "Mesa's rusticl shows no device. It hides those that RUSTICL_ENABLE does not name."
    if now := os.environ.get("RUSTICL_ENABLE"):
        trouble += f" That is now {now!r}."
    if suitable:
        return Finding("rusticl", trouble, f"Set RUSTICL_ENABLE={','.join(suitable)}")
    names = "radeonsi for AMD, iris for Intel, panfrost for Mali or freedreno for Adreno"
    return Finding("rusticl", trouble, f"Set RUSTICL_ENABLE to your GPU's driver: {names}.")


def _failed_devices(checkup: Checkup) -> Iterator[Finding]:
    for each in checkup.devices:
        if each.failure is None:
            continue
        trouble = f"Device {each.facts['index']} cannot run a kernel: {each.failure}"
        if pocl_cache.VARIABLE in each.failure:
            yield Finding("cache-folder", trouble, "The driver is not at fault: give it another folder.")
        elif each.facts["platform"] == "Portable Computing Language" and "link" in each.failure.lower():
            remedy = "PoCL links each kernel with the system's tools: apt install gcc libc6-dev, or dnf install gcc"
            yield Finding("no-linker", trouble, remedy)
        else:
            yield Finding("device-failure", trouble, "Update or reinstall its driver, or pick another with --device.")
