"""Resident memory after loading a model and running it once, less that of the idle runtime, against ONNX Runtime."""

from __future__ import annotations

import tempfile

import harness
import peers
from harness import CATALOGUE, Options
from processes import CLINFER, ONNX_RUNTIME, first_result
from report import Failures, Row, print_setting, print_table, ratio

MEASURED = """
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * __import__("mmap").PAGESIZE
{idle}
idle = resident()
{run}
said = resident() - idle
"""
IDLE_DRIVER = """
import clinfer.opencl
clinfer.opencl.Context({device!r}).close()
"""


def measure(name: str, options: Options) -> Row:
    model = CATALOGUE[name]
    path, feeds = model.path(seeded=options.seeded), model.feeds()
    expected = peers.oracle(path, feeds)

    def megabytes(idle: str, run: str, **environment: str) -> float:
        return int(first_result(MEASURED.format(idle=idle, run=run), path, feeds, expected, environment).said) / 1e6

    theirs = megabytes("import onnxruntime", ONNX_RUNTIME.format(threads=options.threads or 0))
    ours = IDLE_DRIVER.format(device=options.device), CLINFER.format(settings={"device": options.device})
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (megabytes(*ours, XDG_CACHE_HOME=cache) for _ in range(2))
    return {
        "model": name,
        "ONNX Runtime": theirs,
        "clinfer": warm,
        "times as much": ratio(warm, theirs),
        "when it compiles": cold,
        "times as much then": ratio(cold, theirs),
    }


def main() -> None:
    options, device = harness.parse(harness.make_parser(__doc__, ["vit"], device="cpu"))
    print_setting(device, ["onnxruntime"])
    failures = Failures()
    print_table("In MB:", failures.rows(options.models, lambda name: measure(name, options)))
    failures.exit()


if __name__ == "__main__":
    main()
