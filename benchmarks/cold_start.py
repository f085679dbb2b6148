"""From the start of a process to its first result, with every cache empty, against tinygrad on the same device."""

from __future__ import annotations

import tempfile

import harness
import peers
from harness import CATALOGUE, Options
from processes import CLINFER, first_result
from report import Failures, Row, print_setting, print_table, ratio

from clinfer.opencl import Device

TINYGRAD = """
from tinygrad import Device, Tensor
from tinygrad.nn.onnx import OnnxRunner
results = OnnxRunner(model)({name: Tensor(array) for name, array in feeds.items()})
outputs, said = [each.numpy() for each in results.values()], Device["CL"].device_name
"""


def measure(name: str, options: Options, device: Device) -> Row:
    model = CATALOGUE[name]
    path, feeds = model.path(seeded=options.seeded), model.feeds()
    expected = peers.oracle(path, feeds)
    outcomes = []
    for run in (TINYGRAD, CLINFER.format(settings={"device": options.device, "family": options.family})):
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
            outcomes.append(first_result(run, path, feeds, expected, {"DEV": "CL", **caches}))
    theirs, ours = outcomes
    if theirs.said != device.name:
        raise ValueError(f"tinygrad chose {theirs.said}, not {device.name}")
    times = {"tinygrad": theirs.seconds, "clinfer": ours.seconds}
    return {"model": name, **times, "times as long": ratio(ours.seconds, theirs.seconds)}


def main() -> None:
    options, device = harness.parse(harness.make_parser(__doc__, ["onnx"], device="auto"))
    print_setting(device, ["tinygrad"], family=options.family)
    failures = Failures()
    rows = failures.rows(options.models, lambda name: measure(name, options, device))
    print_table("Process start to first result, compiling included, in seconds:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
