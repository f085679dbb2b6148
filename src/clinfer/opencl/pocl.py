"""Compiling for PoCL's CPU device, which needs a linker and compiles on one thread at a time.

It works in three steps: the front end at clBuildProgram, code for any work-group size when the binary is asked for,
and code for one size at the first launch. All hold one lock, so only other processes can share the work.
"""

import marshal
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path

from clinfer.errors import DeviceError
from clinfer.opencl.device import Device

_SOURCES_A_WORKER = 3
"""A worker takes about as long to start as three compiles."""
_MOST_WORKERS = 8
_REQUIRED_SIZE = re.compile(r"reqd_work_group_size\(\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*\)")


def check_linker(device: Device) -> None:
    """PoCL aborts the process when it cannot link. Where the usual tools are absent, let another process find out."""
    if not _can_use_workers(device) or sys.platform != "linux" or (shutil.which("ld") and shutil.which("gcc")):
        return
    # A source that PoCL's own cache cannot hold yet.
    probe = f"__kernel void probe(__global int *x) {{ *x = {int.from_bytes(os.urandom(3))}; }}"
    ended = subprocess.run(_command(device), input=marshal.dumps((probe, "")), capture_output=True, check=False)
    said = ended.stderr.decode(errors="replace").strip()
    if "link" in said.lower() and len(ended.stdout) < 100:
        raise DeviceError(
            f"{device} cannot link kernels: it needs the system's linker and C library "
            f"(`apt install gcc libc6-dev`, `dnf install gcc`). It said: {said.splitlines()[0]}"
        )


def compile_in_parallel(
    device: Device, sources: dict[str, str], options: str, saving: bool
) -> Generator[tuple[str, bytes], None, None]:
    """Keys and binaries, as they get ready. What is left out, for whatever reason, is the caller's to compile."""
    count = min(len(sources) // _SOURCES_A_WORKER, device.compute_units, _usable_cores(), _MOST_WORKERS)
    # Making a binary is half as much work again, which two workers win back only if it is wanted anyway.
    if count < (2 if saving else 3) or not _can_use_workers(device):
        return
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    for key in sorted(sources, key=lambda key: -len(sources[key])):
        jobs.put(key)
    results: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()

    def feed(worker: subprocess.Popen[bytes]) -> None:
        try:
            with suppress(queue.Empty, OSError, EOFError, ValueError), worker:
                assert worker.stdin and worker.stdout
                while True:
                    key = jobs.get_nowait()
                    marshal.dump((sources[key], options), worker.stdin)
                    worker.stdin.flush()
                    results.put((key, marshal.load(worker.stdout)))
        finally:
            results.put(None)

    environment = os.environ | _specialisation(sources.values())
    workers = []
    try:
        with suppress(OSError):
            for _ in range(count):
                pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
                worker = subprocess.Popen(_command(device), stdin=pipe, stdout=pipe, stderr=nowhere, env=environment)
                workers.append(worker)
                threading.Thread(target=feed, args=(worker,), daemon=True).start()
        for _ in workers:
            while result := results.get():
                if result[1]:
                    yield result
    finally:
        for worker in workers:
            worker.kill()


def _specialisation(sources: Iterable[str]) -> dict[str, str]:
    """Has the workers do the first launch's compile too. A process can do that for one size, so take the commonest."""
    sizes = Counter(size for source in sources for size in _REQUIRED_SIZE.findall(source))
    if not sizes:
        return {}
    return {"POCL_BINARY_SPECIALIZE_WG": "-".join(sizes.most_common(1)[0][0]) + "-goffs0-smallgrid"}


def _can_use_workers(device: Device) -> bool:
    # In a frozen or embedding application, sys.executable is the application itself.
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")
    return device.is_pocl and device.kind == "cpu" and is_python


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _command(device: Device) -> list[str]:
    # By path, to spare the worker importing clinfer; -P keeps this folder's queue.py from hiding Python's.
    return [sys.executable, "-P", str(Path(__file__).with_name("pocl_worker.py")), device.platform_version, device.name]
