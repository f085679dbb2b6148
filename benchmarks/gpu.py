"""clinfer against PyTorch on an NVIDIA GPU, NumPy in to NumPy out, and with inputs and outputs left on the device.

PyTorch has batch norm folded, cuDNN autotuned and channels last for fp16, and is replayed as a CUDA graph. "graph" has
its eager kernels, and "compiled" those of torch.compile. The peer is the faster of the two.
"""

from __future__ import annotations

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import harness
import peers
from checks import checked
from harness import CATALOGUE, Options
from report import Failures, Row, note_row, print_setting, print_table, ratio
from timing import in_turns

import clinfer

PEERS = ("graph", "compiled")


class Case(NamedTuple):
    model: str
    precision: str
    batch: int

    def __str__(self) -> str:
        return f"{self.model}, {self.precision}, batch {self.batch}"


class Result(NamedTuple):
    end_to_end: Row
    resident: Row


def cases(options: Options) -> list[Case]:

    every = itertools.product(options.models, options.precisions, options.batches)
    return [Case(*each) for each in every if each[2] == options.batches[0] or each[0] not in harness.GROUPS["others"]]


class Contest:
    """One case. Making it does all that involves no timing, so several can be made side by side."""

    def __init__(self, case: Case, options: Options, failures: Failures, autotuning: AbstractContextManager) -> None:
        """`autotuning` keeps other cases from disturbing cuDNN's choice of kernels."""
        import torch_peers

        model = CATALOGUE[case.model]
        self.case, self.options, self.failures = case, options, failures
        self.path, self.feeds = model.path(seeded=options.seeded), model.feeds(case.batch)
        self.expected = peers.onnxruntime(self.path, self.feeds, threads=2)()
        self.runners: dict[str, Callable[[], object]] = {}
        self.sessions: dict[str, clinfer.Session] = {}
        with failures.recorded(f"{case}, untuned"):
            self._enter("untuned", harness.untuned(self.path, options, precision=case.precision))
        torch_peers.configure()
        module = torch_peers.optimised(model.torch_module(seeded=options.seeded), case.precision)
        for label in options.peers:
            with failures.recorded(f"{case}, {label}"), autotuning if label == "graph" else nullcontext():
                replay = torch_peers.Replay(module, self.feeds, case.precision, compiled=label == "compiled")
                self.runners[label] = checked(replay, self.expected, case.precision)
                self.runners[f"{label} resident"] = replay.resident
        if options.tinygrad and case.precision == "fp32":
            with failures.recorded(f"{case}, tinygrad"):
                self.runners["tinygrad"] = checked(peers.tinygrad(self.path, self.feeds), self.expected)

    def _enter(self, label: str, session: clinfer.Session) -> None:
        self.runners[label] = checked(harness.runner(session, self.feeds), self.expected, self.case.precision)
        self.runners[f"{label} resident"] = harness.resident(session, self.feeds)
        self.sessions[label] = session

    def measure(self) -> Result:
        tuning: Row = {}
        with self.failures.recorded(f"{self.case}, tuned"):
            session, tuning = harness.tuned(self.path, self.feeds, self.options, precision=self.case.precision)
            if session:
                self._enter("tuned", session)
        ms = in_turns(self.runners, self.options.rounds, turn=0.04, pause=0.005)
        resident = {label.split()[0]: time for label, time in ms.items() if label.endswith(" resident")}
        return Result(self._row(ms) | tuning, self._row(resident))

    def _row(self, ms: dict[str, float]) -> dict[str, str | float | None]:
        peer = min((ms[label] for label in PEERS if label in ms), default=None)
        return {
            "model": self.case.model,
            **{label: ms.get(label) for label in ("tinygrad", *PEERS, "untuned", "tuned")},
            **{f"{label} over peer": ratio(peer, ms.get(label)) for label in ("untuned", "tuned")},
        }


def work(case: Case, options: Options, autotuning: AbstractContextManager, parent: Connection) -> None:
    """Each case has a process, so that one that brings the driver down loses only its own row."""
    failures, contest, result = Failures(), None, None
    with failures.recorded(str(case)):
        contest = Contest(case, options, failures, autotuning)
    parent.send("ready")
    parent.recv()
    if contest:
        with failures.recorded(str(case)):
            result = contest.measure()
    parent.send((result, failures))


def gather(options: Options, failures: Failures) -> Iterator[tuple[Case, Result]]:
    """The workers export, load and compile side by side. Then each has the machine to itself."""
    spawner, workers = multiprocessing.get_context("spawn"), {}
    autotuning = spawner.Lock()
    for case in cases(options):
        ours, theirs = spawner.Pipe()
        process = spawner.Process(target=work, args=(case, options, autotuning, theirs))
        process.start()
        theirs.close()
        workers[case] = process, ours
    for _, pipe in workers.values():
        with suppress(EOFError):  # Reported in its turn.
            pipe.recv()
    for case, (process, pipe) in workers.items():
        with failures.recorded(str(case)):
            pipe.send("start")
            result, failed = pipe.recv()
            failures += failed
            if result:
                yield case, result
        # Tearing down a CUDA context would disturb the next one's timing, and can take long.
        process.kill()
        process.join()


def main() -> None:
    parser = harness.make_parser(__doc__, ["onnx"], device="gpu")
    harness.add_tuning(parser, "none")
    parser.add_argument("--batches", nargs="+", type=int, default=[1], help="the group `others` takes only the first")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tinygrad", action="store_true", help="also time tinygrad on OpenCL, in fp32; it needs clang")
    options, device = harness.parse(parser)
    weights = "seeded" if options.seeded else "pretrained"
    packages = ["torch", "onnxruntime", *["tinygrad"] * options.tinygrad]
    print_setting(device, packages, weights=weights, tuning=options.tuning, family=options.family)

    failures, results = Failures(), {}
    for case, result in gather(options, failures):
        results[case] = result
        note_row({"case": str(case), **result.end_to_end})
        note_row({"case": f"{case}, resident", **result.resident})
    tables: dict[str, list[Result]] = {}
    for case in cases(options):
        title = f"{case.precision}, batch {case.batch}" + ", others" * (case.model in harness.GROUPS["others"])
        tables.setdefault(title, []).append(results.get(case) or Result({"model": case.model}, {"model": case.model}))
    for title, rows in tables.items():
        print_table(f"{title}, NumPy in to NumPy out, in ms; ratios are of speed:", [row.end_to_end for row in rows])
        print_table(f"{title}, inputs and outputs on the device, in ms:", [row.resident for row in rows])
    failures.exit()


if __name__ == "__main__":
    main()
