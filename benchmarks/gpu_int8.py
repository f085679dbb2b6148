"""Quantized models against their float originals in fp16, with inputs and outputs left on the device."""

from __future__ import annotations

from contextlib import ExitStack

import harness
import peers
from checks import checked
from harness import CATALOGUE, Options
from report import Failures, Row, print_setting, print_table, ratio
from timing import in_turns


def measure(name: str, options: Options) -> Row:
    runners = {}
    with ExitStack() as stack:
        for label, each in {"fp16": name, "int8": f"{name}-qdq"}.items():
            path, feeds = CATALOGUE[each].path(seeded=options.seeded), CATALOGUE[each].feeds(options.batch)
            session = stack.enter_context(harness.untuned(path, options, precision="fp16"))
            checked(harness.runner(session, feeds), peers.oracle(path, feeds), harness.limit_for(each, "fp16"))
            runners[label] = harness.resident(session, feeds)
        ms = in_turns(runners, options.rounds, turn=0.05, pause=0.01)
    return {"model": name, **ms, "ratio": ratio(ms["fp16"], ms["int8"])}


def main() -> None:
    parser = harness.make_parser(__doc__, ["resnet50", "minilm"], "gpu", ["mobilenetv2", "resnet50", "minilm"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options, device = harness.parse(parser, ["mobilenetv2", "resnet50", "minilm"])
    print_setting(device, ["onnxruntime"], family=options.family, batch=options.batch)
    failures = Failures()
    rows = failures.rows(options.models, lambda name: measure(name, options))
    print_table("A run in ms; the ratio is of speed:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
