"""Fetches further OpenCL drivers and GPU compilers into a folder, and installs nothing in the system.

It runs on Debian 12 for x86-64. Each part leaves a launcher of its name in the folder's `bin`: see docs/testing.md.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from platformdirs import user_cache_path

__all__ = ["FOLDER", "launcher", "versions"]

FOLDER = Path(os.environ.get("CLINFER_DRIVERS") or user_cache_path("clinfer") / "drivers").resolve()

_NEWEST = ("sid", "testing")
"""No stable release has these compilers. Either suite can be uninstallable for some days, but rarely both."""
_QEMU = "qemu-aarch64-static -cpu ${QEMU_CPU:-cortex-a76}"


def _run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def _mirror() -> str:
    """The Debian archive that apt is set up for."""
    listed = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not listed:
        raise SystemExit("apt knows no Debian archive: run `apt-get update` first")
    return listed[0]


def _download(suite: str, architecture: str, packages: list[str], apt: Path) -> list[Path]:
    """The packages with all that they depend on."""
    for each in ("lists/partial", "archives/partial", "parts"):
        (apt / each).mkdir(parents=True)
    (apt / "status").touch()
    keys = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    (apt / "sources").write_text(f"deb {keys} {_mirror()} {suite} main\n")
    settings = {
        "Dir::Etc::sourcelist": apt / "sources",
        "Dir::Etc::sourceparts": apt / "parts",
        "Dir::State::lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Sandbox::User": "root",
        "Acquire::Retries": 3,
        "Debug::NoLocking": 1,
    }
    command = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*command, "update")
    _run(*command, "install", "--download-only", "--no-install-recommends", *packages)
    return sorted(apt.glob("archives/*.deb"))


def _unpack(root: Path, suites: tuple[str, ...], architecture: str, packages: str) -> None:
    """From the first suite that can install them."""
    for suite in suites:
        with tempfile.TemporaryDirectory() as apt:
            try:
                files = _download(suite, architecture, packages.split(), Path(apt))
            except subprocess.CalledProcessError:
                continue
            for file in files:
                _run("dpkg", "--extract", file, root)
            named = (file.stem for file in files if file.name.split("_")[0] in packages.split())
            (root / "versions").write_text(" ".join(named))
            return
    raise SystemExit(f"apt cannot fetch {packages} for {architecture} from {' or '.join(suites)}")


def _script(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _over_system(root: Path) -> str:
    """Runs a command with the root's libraries laid over the system's, which no other process sees.

    They need a newer C library, and Mesa looks for some of its files by their absolute paths.
    """
    mount = f'mount -t overlay overlay -o "lowerdir={root}/usr/lib:/usr/lib" /usr/lib'
    return f"""exec unshare --mount $([ "$(id -u)" = 0 ] || echo --map-root-user) sh -c '{mount} && exec "$@"' sh"""


def _amd(root: Path) -> str:
    _unpack(root, ("bookworm",), "amd64", "clang-19")
    conda = ["--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix", root / "rocm"]
    _run("micromamba", "create", *conda, "rocm-device-libs=6.4.3")
    return (
        f'export LD_LIBRARY_PATH="{root}/usr/lib/x86_64-linux-gnu"\n'
        f'exec "{root}/usr/lib/llvm-19/bin/clang" -x cl -cl-std=CL1.2 -target amdgcn-amd-amdhsa '
        f'--rocm-device-lib-path="{root}/rocm/lib/amdgcn/bitcode" "$@"'
    )


def _ocloc(root: Path) -> str:
    _unpack(root, _NEWEST, "amd64", "intel-ocloc intel-opencl-icd")
    libraries = root / "usr/lib/x86_64-linux-gnu"
    path, program = f"{libraries}:{libraries}/intel-opencl:{root}/usr/lib", min(root.glob("usr/bin/ocloc-*"))
    return f'exec "{libraries}/ld-linux-x86-64.so.2" --library-path "{path}" "{program}" "$@"'


def _mesa(root: Path) -> str:
    _unpack(root, _NEWEST, "amd64", "mesa-opencl-icd mesa-drm-shim")
    return (
        f'export OCL_ICD_VENDORS="{root}/etc/OpenCL/vendors" RUSTICL_ENABLE="${{RUSTICL_ENABLE:-llvmpipe}}"\n'
        f'{_over_system(root)} "$@"'
    )


def _mesa_arm64(root: Path) -> str:
    _unpack(root, _NEWEST, "arm64", "mesa-opencl-icd mesa-drm-shim")
    return f'export OCL_ICD_VENDORS="{root}/etc/OpenCL/vendors"\n{_over_system(root)} {_QEMU} "$@"'


def _arm64(root: Path) -> str:
    _unpack(root, ("bookworm",), "arm64", "python3 pocl-opencl-icd ocl-icd-libopencl1")
    for link in [each for each in root.rglob("*") if each.is_symlink() and each.readlink().is_absolute()]:
        inside = root / link.readlink().relative_to("/")
        link.unlink()
        link.symlink_to(inside)
    # PoCL finds its files from its own path, by calls that QEMU does not redirect.
    (root / "etc/OpenCL/vendors/pocl.icd").write_text(f"{root}/usr/lib/aarch64-linux-gnu/libpocl.so.2\n")
    # PoCL links each kernel with the first linker on the path, which is a program of the host.
    folders = ("lib/aarch64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib/gcc/aarch64-linux-gnu/12")
    searched = " ".join(f'-L"{root}/{each}"' for each in folders)
    for name in ("ld", "aarch64-linux-gnu-ld"):
        _script(root / "host" / name, f'exec /usr/bin/aarch64-linux-gnu-ld --sysroot="{root}" {searched} "$@"')
    return f'export OCL_ICD_VENDORS="{root}/etc/OpenCL/vendors" PATH="{root}/host:$PATH"\nexec {_QEMU} -L "{root}" "$@"'


def _arm64_python(root: Path) -> str:
    emulator, system = launcher("arm64"), FOLDER / "arm64"
    needs = [each.name for each in map(Requirement, metadata.requires("clinfer") or ()) if not each.marker]
    wheels = [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_27", "_2_28")]
    wheels += ["--python-version=3.11", "--only-binary=:all:"]
    _run(sys.executable, "-m", "pip", "install", "--quiet", "--target", root, *wheels, *needs)
    # The script names itself as the program, so that child processes are emulated too.
    return (
        f'export PYTHONHOME="{system}/usr" PYTHONPATH="{root}:$PYTHONPATH"\n'
        f'exec "{emulator}" -0 "$0" "{system}/usr/bin/python3.11" "$@"'
    )


_PARTS: dict[str, Callable[[Path], str]] = {
    "amd": _amd,
    "ocloc": _ocloc,
    "mesa": _mesa,
    "mesa-arm64": _mesa_arm64,
    "arm64": _arm64,
    "arm64-python": _arm64_python,
}
"""Each fills its folder, and gives the text of its launcher."""


def launcher(part: str) -> Path:
    """The script that runs the part, which is fetched now unless the folder has it."""
    script, root = FOLDER / "bin" / part, FOLDER / part
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f".{part}.lock"):
        if not script.exists():
            shutil.rmtree(root, ignore_errors=True)  # What an interrupted fetch left.
            root.mkdir()
            _script(script, _PARTS[part](root))
    return script


def versions(part: str) -> str:
    """Its Debian packages."""
    launcher(part)
    return (FOLDER / part / "versions").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The folder is $CLINFER_DRIVERS, now {FOLDER}.")
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(_PARTS)}")
    parts = parser.parse_args().parts or list(_PARTS)
    if unknown := [part for part in parts if part not in _PARTS]:
        parser.error(f"no part named {', '.join(unknown)}; choose from {', '.join(_PARTS)}")
    for part in parts:
        print(launcher(part), flush=True)


if __name__ == "__main__":
    main()
