"""The arena that holds a model's activations, against the largest set of them that is alive at once."""

from __future__ import annotations

import harness
import peers
from checks import RELATIVE_LIMITS, checked
from harness import CATALOGUE, Options
from report import Failures, Row, print_setting, print_table, ratio

from clinfer.inspection import inspect


def measure(name: str, options: Options) -> Row:
    model = CATALOGUE[name]
    path, feeds = model.path(seeded=options.seeded), model.feeds(options.batch)
    with harness.untuned(path, options, precision=options.precision) as session:
        checked(harness.runner(session, feeds), peers.oracle(path, feeds), options.precision)
        memory = inspect(session, feeds).memory
    return {
        "model": name,
        "without reuse": memory.all_activations / 1e6,
        "largest live set": memory.peak_live / 1e6,
        "arena": memory.arena / 1e6,
        "arena over live set": ratio(memory.arena, memory.peak_live),
    }


def main() -> None:
    parser = harness.make_parser(__doc__, ["fp32"], device="auto")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", choices=list(RELATIVE_LIMITS), default="fp32")
    options, device = harness.parse(parser)
    print_setting(device, [], family=options.family)
    failures = Failures()
    rows = failures.rows(options.models, lambda name: measure(name, options))
    print_table(f"Activations in MB, {options.precision}, batch {options.batch}:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
