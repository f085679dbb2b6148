"""`Session.stream` against a loop over `Session.run`, NumPy in to NumPy out, on inputs that differ in turn."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from statistics import median

import harness
import peers
from checks import RELATIVE_LIMITS, require_close
from harness import CATALOGUE, Options
from model_cache import Feeds
from report import Failures, Row, print_setting, print_table, ratio

DISTINCT_INPUTS = 3
CHECKED_ITEMS = 10


def measure(name: str, batch: int, options: Options) -> Row:
    model = CATALOGUE[name]
    path, inputs = model.path(seeded=options.seeded), [model.feeds(batch, seed) for seed in range(DISTINCT_INPUTS)]

    def items(count: int) -> Iterable[Feeds]:
        return itertools.islice(itertools.cycle(inputs), count)

    def ms_an_item(way: Callable[[Iterable[Feeds]], Iterable[object]], count: int) -> float:
        """Starting and ending the stream included."""
        start = time.perf_counter()
        for _ in way(items(count)):
            pass
        return (time.perf_counter() - start) * 1e3 / count

    with harness.untuned(path, options, precision=options.precision) as session:
        expected = [session.run(feeds) for feeds in inputs]
        require_close(list(expected[0].values()), peers.oracle(path, inputs[0]), options.precision)
        for outputs, wanted in zip(session.stream(items(CHECKED_ITEMS)), itertools.cycle(expected)):
            if any(outputs[name].tobytes() != array.tobytes() for name, array in wanted.items()):
                raise ValueError("the stream's outputs differ from the loop's")
        ways = {"loop": lambda feeds: map(session.run, feeds), "stream": session.stream}
        count = max(int(options.seconds * 1e3 / ms_an_item(ways["loop"], 5)), 5)
        rounds = [{label: ms_an_item(way, count) for label, way in ways.items()} for _ in range(options.rounds)]
    ms = {label: median(each[label] for each in rounds) for label in ways}
    return {
        "model": name,
        "MB in": sum(array.nbytes for array in inputs[0].values()) / 1e6,
        "MB out": sum(array.nbytes for array in expected[0].values()) / 1e6,
        "items": count,
        **ms,
        "speed-up": ratio(ms["loop"], ms["stream"]),
    }


def main() -> None:
    parser = harness.make_parser(__doc__, ["onnx"], device="auto")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precision", choices=list(RELATIVE_LIMITS), default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each way in each round")
    options, device = harness.parse(parser)
    print_setting(device, [], weights="seeded" if options.seeded else "pretrained", family=options.family)
    failures = Failures()
    for batch in options.batches:
        rows = failures.rows(options.models, lambda name, batch=batch: measure(name, batch, options))
        print_table(f"{options.precision}, batch {batch}, in ms an item:", rows)
    failures.exit()


if __name__ == "__main__":
    main()
