"""Host and device memory over many runs, changing shapes, streams and load-and-close cycles. Fails if they grow."""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from model_cache import Feeds
from report import Failures, Row, note_row, print_setting, print_table

import clinfer
from clinfer.opencl import Buffer, Context, Device, Image, PinnedMemory, select_device

ROWS, WIDTH = 300, 256
WARM_UP = 0.1
"""The share of each trial that goes before the first reading, while allocators and caches fill."""
TOLERATED_MB = 8


class Reading(NamedTuple):
    host_mb: float
    buffers_mb: float
    driver_mb: float | None
    threads: int
    files: int


def read(device: Device) -> Reading:
    gc.collect()
    memory = [each for each in gc.get_objects() if type(each) in (Buffer, Image, PinnedMemory) and not each.released]
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Reading(
        pages * os.sysconf("SC_PAGE_SIZE") / 1e6,
        sum(each.nbytes for each in memory) / 1e6,
        _nvidia_mb() if device.compute_capability and shutil.which("nvidia-smi") else None,
        threading.active_count(),
        len(os.listdir("/proc/self/fd")),
    )


def _nvidia_mb() -> float:
    """Of all processes, since a container hides which is ours."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.check_output(query, text=True).split())) * 2**20 / 1e6


def make_model() -> bytes:
    """Four dense layers and a softmax, with 1 MB of weights: a leak of one session would show."""
    layers = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})" for n in range(4))
    signature = f"(float[rows, {WIDTH}] x0) => (float[rows, {WIDTH}] y)"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {layers} y = Softmax(x4) }}'
    )
    weights = np.random.default_rng(0).standard_normal((4, WIDTH, WIDTH), "f4") / WIDTH**0.5
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights))
    return model.SerializeToString()


class Trials:
    """Each takes one step for each result that it yields, for ever."""

    def __init__(self, device: Device, chain_kernels: bool = True) -> None:
        self._device, self._model, self._chain_kernels = device, make_model(), chain_kernels
        self._x = np.random.default_rng(1).standard_normal((ROWS, WIDTH), "f4")
        with clinfer.Session(self._model, backends=["reference"]) as reference:
            self._y = reference.run({"x0": self._x})["y"]

    def check(self, outputs: Feeds) -> None:
        np.testing.assert_allclose(outputs["y"], self._y[: len(outputs["y"])], rtol=1e-3)

    def _open(self, device: Device | Context) -> clinfer.Session:
        return clinfer.Session(self._model, device, chain_kernels=self._chain_kernels)

    def runs(self) -> Iterator[Feeds]:
        with self._open(self._device) as session:
            yield from map(session.run, itertools.repeat({"x0": self._x[:1]}))

    def runs_with_new_shapes(self) -> Iterator[Feeds]:
        """More shapes than are remembered, so each run works its sizes out anew."""
        with self._open(self._device) as session:
            for rows in range(1, ROWS, 13):  # Each size class is compiled once, which is no leak.
                session.run({"x0": self._x[:rows]})
            for rows in itertools.cycle(range(ROWS, 0, -1)):
                yield session.run({"x0": self._x[:rows]})

    def abandoned_streams(self) -> Iterator[Feeds]:
        with self._open(self._device) as session:
            while True:
                yield next(itertools.islice(session.stream(itertools.repeat({"x0": self._x})), 3, None))

    def sessions_on_one_context(self) -> Iterator[Feeds]:
        with Context(self._device) as context:
            yield from self._cycles(context)

    def sessions_never_closed(self) -> Iterator[Feeds]:
        with Context(self._device) as context:
            while True:
                yield self._open(context).run({"x0": self._x[:1]})

    def sessions_with_their_own_context(self) -> Iterator[Feeds]:
        return self._cycles(self._device)

    def _cycles(self, device: Device | Context) -> Iterator[Feeds]:
        while True:
            with self._open(device) as session:
                outputs = session.run({"x0": self._x[:1]})
            yield outputs


def endure(
    device: Device, steps: Iterator[Feeds], count: int, check: Callable[[Feeds], None], seconds: float = float("inf")
) -> tuple[int, Reading, Reading]:
    """The steps taken in the time allowed, and the readings before and after them."""

    def take(count: int, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        for taken, outputs in enumerate(steps, 1):
            if taken >= count or time.monotonic() > deadline:
                check(outputs)
                break
        return taken

    take(max(int(count * WARM_UP), min(count, 40)), seconds / 2)
    before = read(device)
    return take(count, seconds), before, read(device)


def grown(before: Reading, after: Reading) -> list[str]:
    allowed = Reading(TOLERATED_MB, 0.01, TOLERATED_MB, 0, 0)
    return [
        f"{name} grew from {first:g} to {last:g}"
        for name, first, last, slack in zip(Reading._fields, before, after, allowed, strict=True)
        if first is not None and last > first + slack
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="as for Session")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=1000, help="of each other trial")
    parser.add_argument("--seconds", type=float, default=45, help="after which a trial ends early")
    parser.add_argument("--no-chains", action="store_true", help="launch each kernel through the queue")
    options = parser.parse_args()
    device = select_device(options.device)
    print_setting(device, [])
    trials, failures, rows = Trials(device, not options.no_chains), Failures(), []
    for trial in (name for name in vars(Trials) if not name.startswith("_") and name != "check"):
        label, count = trial.replace("_", " "), options.runs if trial == "runs" else options.cycles
        with failures.recorded(label):
            taken, before, after = endure(device, getattr(trials, trial)(), count, trials.check, options.seconds)
            row: Row = {"trial": label, "steps": taken} | {
                name: f"{first:.1f} → {last:.1f}"
                for name, first, last in zip(("host RSS", "buffers", "nvidia-smi"), before, after, strict=False)
                if first is not None
            }
            rows.append(row)
            note_row(row)
            failures += [f"{label}: {growth}" for growth in grown(before, after)]
    print_table("Memory in MB, after a warm-up and at the end:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
