"""What ten times the batch costs in time and in activation memory."""

from __future__ import annotations

from contextlib import ExitStack

import harness
import peers
from checks import checked
from harness import CATALOGUE, Options
from report import Failures, Row, print_setting, print_table, ratio
from timing import in_turns

from clinfer.inspection import inspect


def measure(name: str, options: Options) -> Row:
    model = CATALOGUE[name]
    path, runners, arenas = model.path(seeded=options.seeded), {}, []
    with ExitStack() as stack:
        for batch in (1, 10):
            session, feeds = stack.enter_context(harness.untuned(path, options)), model.feeds(batch)
            runners[f"batch {batch}"] = checked(harness.runner(session, feeds), peers.oracle(path, feeds))
            arenas.append(inspect(session, feeds).memory.arena)
        ms = in_turns(runners, options.rounds)
    return {"model": name, **ms, "time": ratio(ms["batch 10"], ms["batch 1"]), "memory": ratio(arenas[1], arenas[0])}


def main() -> None:
    parser = harness.make_parser(__doc__, ["onnx"], device="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options, device = harness.parse(parser)
    print_setting(device, [], threads=options.threads, family=options.family)
    failures = Failures()
    print_table("Untuned, in ms:", failures.rows(options.models, lambda name: measure(name, options)))
    failures.exit()


if __name__ == "__main__":
    main()
