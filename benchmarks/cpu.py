"""clinfer on a CPU device against ONNX Runtime, OpenVINO and LiteRT, NumPy in to NumPy out, on as many threads."""

from __future__ import annotations

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import harness
import peers
from checks import Outputs, Runner, checked
from harness import CATALOGUE, Options
from model_cache import Feeds
from report import Failures, Row, note, print_setting, print_table, ratio
from timing import in_turns

OWN_RUNTIMES = {"onnx": ("ONNX Runtime", peers.onnxruntime), "tflite": ("LiteRT", peers.litert)}
OPENVINO_STEPS = 16
"""Its int8 kernels do not round as LiteRT's reference kernels do."""


def _openvino(path: Path, feeds: Feeds, expected: Outputs, limit: str, threads: int) -> dict[str, Runner]:
    """It is no model's own runtime, so it may refuse one without failing the benchmark."""
    if not find_spec("openvino"):
        return {}
    try:
        return {"OpenVINO": checked(peers.openvino(path, feeds, threads), expected, limit, OPENVINO_STEPS)}
    except Exception as error:
        note(f"{path.stem}: OpenVINO is left out: {' '.join(str(error).split())[:200]}")
        return {}


def measure(name: str, options: Options, threads: int) -> Row:
    model = CATALOGUE[name]
    path, feeds = model.path(seeded=options.seeded), model.feeds()
    expected, limit = peers.oracle(path, feeds), harness.limit_for(name, options.precision)
    with ExitStack() as stack:
        untuned = stack.enter_context(harness.untuned(path, options, precision=options.precision))
        ours = {"untuned": checked(harness.runner(untuned, feeds), expected, limit)}
        tuned, tuning = harness.tuned(path, feeds, options, precision=options.precision)
        if tuned:
            ours["tuned"] = checked(harness.runner(stack.enter_context(tuned), feeds), expected, limit)
        own, start_own = OWN_RUNTIMES[model.format]
        rivals = {own: start_own(path, feeds, threads)}
        rivals |= _openvino(path, feeds, expected, limit, threads)
        ms = in_turns(rivals | ours, options.rounds)
    best = ms["tuned" if tuned else "untuned"]
    return {
        "model": name,
        **{label: ms.get(label) for label in ("ONNX Runtime", "LiteRT", "OpenVINO", "untuned", "tuned")},
        "over own runtime": ratio(ms[own], best),
        "over fastest": ratio(min(ms[rival] for rival in rivals), best),
        "untuned over tuned": ratio(ms.get("tuned"), ms["untuned"]),
        **tuning,
    }


def main() -> None:
    parser = harness.make_parser(__doc__, ["main"], device="cpu")
    harness.add_tuning(parser)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32", help="clinfer's alone")
    parser.add_argument("--rounds", type=int, default=5)
    options, device = harness.parse(parser)
    if device.kind != "cpu":
        parser.error(f"{device} is no CPU device")
    threads, packages = device.compute_units, ["onnxruntime", "ai-edge-litert", "openvino"]
    print_setting(device, packages, threads=threads, tuning=options.tuning, family=options.family)
    failures = Failures()
    rows = failures.rows(options.models, lambda name: measure(name, options, threads))
    print_table("Batch 1, NumPy in to NumPy out, in ms; ratios are of speed:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
