"""A text model on shapes that it has not seen: time against ONNX Runtime, planning included, builds, and memory."""

from __future__ import annotations

import itertools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import harness
import peers
from checks import Outputs, checked, require_close
from harness import CATALOGUE, Options
from model_cache import Feeds
from report import Failures, Ratio, Row, print_setting, print_table
from timing import PAUSE

import clinfer
from clinfer.opencl import Context

Pair = tuple[int, int]
"""Batch and length."""

HANDFUL = [(1, 128), (2, 17), (4, 64), (3, 9), (1, 30)]


def unseen_pairs(count: int) -> list[Pair]:
    pairs = [pair for pair in itertools.product(range(1, 9), range(2, 129)) if pair not in HANDFUL]
    return random.Random(0).sample(pairs, count)


def feeds_for(name: str, pair: Pair) -> Feeds:
    return CATALOGUE[name].feeds(pair[0], length=pair[1])


def builds(session: clinfer.Session) -> int:
    assert session.context is not None
    return session.context.builds


@contextmanager
def after_a_handful(name: str, options: Options) -> Iterator[clinfer.Session]:
    """A session with no programs on disk, where those of an earlier run would hide builds."""
    path = CATALOGUE[name].path(seeded=options.seeded)
    with Context(options.device, threads=options.threads, cache=None) as context, harness.no_results() as empty:
        file = options.tuning_file or empty
        with clinfer.Session(path, context, backends=["fused"], tuning_file=file, family=options.family) as session:
            for pair in HANDFUL:
                feeds = feeds_for(name, pair)
                checked(harness.runner(session, feeds), peers.oracle(path, feeds))
            yield session


def _turn(run: Callable[[Feeds], Outputs], all_feeds: Sequence[Feeds]) -> tuple[float, list[Outputs]]:
    time.sleep(PAUSE)
    start = time.perf_counter()
    outputs = [run(feeds) for feeds in all_feeds]
    return time.perf_counter() - start, outputs


def measure_time(name: str, session: clinfer.Session, options: Options) -> Row:
    """A shape is unseen only once, so each round has pairs of its own, and the timed outputs are the checked ones."""
    peer = peers.onnxruntime_session(CATALOGUE[name].path(seeded=options.seeded), options.threads or 0)
    for pair in HANDFUL:
        peer.run(None, feeds_for(name, pair))
    pairs, before, rounds = unseen_pairs(options.pairs * options.rounds), builds(session), []
    for first in range(0, len(pairs), options.pairs):
        all_feeds = [feeds_for(name, pair) for pair in pairs[first : first + options.pairs]]
        theirs, expected = _turn(lambda feeds: peer.run(None, feeds), all_feeds)
        ours, results = _turn(lambda feeds: list(session.run(feeds).values()), all_feeds)
        for outputs, wanted in zip(results, expected, strict=True):
            require_close(outputs, wanted)
        rounds.append((theirs, ours, ours / theirs))
    theirs, ours, times = map(median, zip(*rounds, strict=True))
    return {
        "model": name,
        "ONNX Runtime": theirs,
        "clinfer": ours,
        "times as long": Ratio(times),
        "builds for the handful": before,
        "builds after it": builds(session) - before,
    }


def measure_memory(name: str, session: clinfer.Session, count: int) -> Iterator[Row]:
    before = builds(session)
    for done, pair in enumerate(unseen_pairs(count), 1):
        session.run(feeds_for(name, pair))
        if done % max(count // 10, 1) == 0:
            yield {"shapes": done, "resident, MB": _resident_bytes() / 1e6, "builds": builds(session) - before}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = harness.make_parser(__doc__, ["minilm"], device="auto")
    parser.add_argument("--tuning-file", help="(default: untuned)")
    parser.add_argument("--pairs", type=int, default=30, help="unseen (batch, length) pairs in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shapes", type=int, default=1000, help="to watch memory over, on Linux; 0 skips that")
    options, device = harness.parse(parser)
    print_setting(device, ["onnxruntime"], threads=options.threads, family=options.family)
    failures = Failures()
    for name in options.models:
        with failures.recorded(name), after_a_handful(name, options) as session:
            title = f"{options.pairs} unseen (batch, length) pairs after {len(HANDFUL)} others, in seconds:"
            print_table(title, [measure_time(name, session, options)])
            print_table(f"{name}'s process over many shapes:", list(measure_memory(name, session, options.shapes)))
    failures.exit()


if __name__ == "__main__":
    main()
