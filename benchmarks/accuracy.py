"""Every model with no layer on the host, against ONNX Runtime or LiteRT. Fails if one is beyond its limit.

The limits: relative L2 error of 1e-3 in fp32 and 3e-2 in fp16, and for int8 one step from LiteRT's reference kernels.
The full-size QDQ models may be off by 5e-2.
"""

from __future__ import annotations

import harness
import peers
from checks import RELATIVE_LIMITS, deviation
from harness import CATALOGUE, Options
from report import Failures, Row, print_setting, print_table


def measure(name: str, options: Options, failures: Failures) -> Row:
    model = CATALOGUE[name]
    path, feeds = model.path(seeded=options.seeded), model.feeds()
    expected = peers.oracle(path, feeds)
    row = {"model": name}
    for precision in options.precisions:
        row[precision] = "failed"
        with failures.recorded(f"{name}, {precision}"):
            tuned, _ = harness.tuned(path, feeds, options, precision=precision)
            with tuned or harness.untuned(path, options, precision=precision) as session:
                found = deviation(harness.runner(session, feeds)(), expected, harness.limit_for(name, precision))
            row[precision] = str(found)
            if not found.passes:
                row[precision] = f"**{found}**"
                failures.append(f"{name}, {precision}: off by {found}, and the limit is {found.limit:g}")
    return row


def main() -> None:
    parser = harness.make_parser(__doc__, ["set", "architectures"], device="auto")
    harness.add_tuning(parser, level="none")
    parser.add_argument("--precisions", nargs="+", choices=list(RELATIVE_LIMITS), default=list(RELATIVE_LIMITS))
    options, device = harness.parse(parser)
    print_setting(device, ["onnxruntime", "ai-edge-litert"], tuning=options.tuning, family=options.family)
    failures = Failures()
    rows = failures.rows(options.models, lambda name: measure(name, options, failures))
    print_table("The worst output's relative L2 error, or its largest difference in int8 steps:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
