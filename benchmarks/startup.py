"""From the start of a process to its first result, with the program cache warm, against ONNX Runtime."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import harness
import numpy as np
import peers
from checks import Outputs, require_close
from harness import CATALOGUE, Options
from report import Failures, Row, print_setting, print_table, ratio

PROGRAM = """
import sys
import numpy as np
model, feeds = sys.argv[1], dict(np.load(sys.argv[2]))
{run}
print(flush=True)
np.savez(sys.argv[3], *outputs)
"""
CLINFER = """
import clinfer
session = clinfer.Session(model, backends=["fused"], **{settings!r})
outputs = session.run(feeds).values()
"""
ONNX_RUNTIME = """
import onnxruntime
onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {threads}
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
outputs = session.run(None, feeds)
"""


def first_result(run: str, model: Path, feeds: Path, expected: Outputs) -> float:
    """The seconds until a new process says that it has its outputs. Saving them and exiting are not counted."""
    saved = feeds.with_name("outputs.npz")
    command = [sys.executable, "-c", PROGRAM.format(run=run), str(model), str(feeds), str(saved)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.readline()
        spent = time.perf_counter() - start
    if process.returncode:
        raise ChildProcessError(f"the process ended with status {process.returncode}")
    with np.load(saved) as outputs:
        require_close(list(outputs.values()), expected)
    return spent


def measure(name: str, options: Options) -> Row:
    model = CATALOGUE[name]
    path, feeds = model.path(seeded=options.seeded), model.feeds()
    expected = peers.oracle(path, feeds)
    settings = {"device": options.device, "threads": options.threads, "family": options.family}
    programs = {
        "ONNX Runtime": ONNX_RUNTIME.format(threads=options.threads or 0),
        "clinfer": CLINFER.format(settings=settings | {"tuning_file": options.tuning_file}),
    }
    with tempfile.TemporaryDirectory() as folder:
        stored = Path(folder) / "feeds.npz"
        np.savez(stored, allow_pickle=False, **feeds)
        rounds = [
            [first_result(run, path, stored, expected) for run in programs.values()] for _ in range(options.rounds + 1)
        ]
    theirs, ours = map(median, zip(*rounds[1:], strict=True))  # The first round fills the caches.
    return {"model": name, "ONNX Runtime": theirs, "clinfer": ours, "times as long": ratio(ours, theirs)}


def main() -> None:
    parser = harness.make_parser(__doc__, ["resnet50", "minilm"], device="auto")
    parser.add_argument("--tuning-file", help="(default: the user's)")
    parser.add_argument("--rounds", type=int, default=5)
    options, device = harness.parse(parser)
    print_setting(device, ["onnxruntime"], threads=options.threads, family=options.family)
    failures = Failures()
    rows = failures.rows(options.models, lambda name: measure(name, options))
    print_table("Process start to first result, in seconds:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
