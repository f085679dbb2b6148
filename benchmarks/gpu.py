"""clinfer against PyTorch on an NVIDIA GPU, NumPy in to NumPy out, and with inputs and outputs left on the device.

"graph" is PyTorch at its best: batch norm folded, cuDNN autotuned, channels last for fp16, replayed as a CUDA graph.
"""

from __future__ import annotations

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import harness
import peers
from checks import checked
from harness import CATALOGUE, Options
from model_cache import Feeds
from report import Failures, Row, note_row, print_setting, print_table, ratio
from timing import in_turns

import clinfer
from clinfer.opencl import DeviceArray

READY, START, DONE = "ready", "start", "done"


class Case(NamedTuple):
    precision: str
    batch: int

    def __str__(self) -> str:
        return f"{self.precision}, batch {self.batch}"


class Result(NamedTuple):
    case: Case
    end_to_end: Row
    resident: Row


def cases(options: Options) -> list[Case]:
    return [Case(precision, batch) for batch, precision in itertools.product(options.batches, options.precisions)]


class Contest:
    """One model. Making it does all that involves no timing, so several can be made side by side."""

    def __init__(self, name: str, options: Options, failures: Failures) -> None:
        import torch_peers

        model = CATALOGUE[name]
        self.name, self.options, self.failures = name, options, failures
        self.path = model.path(seeded=options.seeded)
        self.feeds = {batch: model.feeds(batch) for batch in options.batches}
        self.expected = {batch: peers.oracle(self.path, feeds) for batch, feeds in self.feeds.items()}
        self.modules = {}
        with failures.recorded(f"{name}, PyTorch"):
            torch_peers.configure()
            module = model.torch_module(seeded=options.seeded)
            for precision in options.precisions:
                self.modules[precision] = torch_peers.plain(module, precision), torch_peers.optimised(module, precision)
        # A session for each batch: one that has seen several writes more general kernels.
        self.untuned = {}
        for case in cases(options):
            with failures.recorded(f"{name}, {case}, untuned"):
                session = harness.untuned(self.path, options, precision=case.precision)
                checked(harness.runner(session, self.feeds[case.batch]), self.expected[case.batch], case.precision)
                self.untuned[case] = session

    def measure(self, case: Case) -> Result:
        feeds, expected = self.feeds[case.batch], self.expected[case.batch]
        runners = self._peers(case)
        sessions = {"untuned": self.untuned.pop(case)} if case in self.untuned else {}
        tuning: Row = {}
        with self.failures.recorded(f"{self.name}, {case}, tuned"):
            session, tuning = harness.tuned(self.path, feeds, self.options, precision=case.precision)
            if session:
                checked(harness.runner(session, feeds), expected, case.precision)
                sessions["tuned"] = session
        with ExitStack() as stack:
            for label, session in sessions.items():
                runners[label] = harness.runner(stack.enter_context(session), feeds)
                with self.failures.recorded(f"{self.name}, {case}, {label} resident"):
                    runners[f"{label} resident"] = _resident(session, feeds)
            ms = in_turns(runners, self.options.rounds, turn=0.05, pause=0.01)
            best = "tuned" if "tuned" in sessions else "untuned"
            profile = sessions[best].profile(feeds) if sessions else None
        end_to_end = {
            "model": self.name,
            **{label: ms.get(label) for label in ("tinygrad", "eager", "graph", "untuned", "tuned")},
            "over eager": ratio(ms.get("eager"), ms.get(best)),
            "untuned over graph": ratio(ms.get("graph"), ms.get("untuned")),
            "tuned over graph": ratio(ms.get("graph"), ms.get("tuned")),
            "untuned over tuned": ratio(ms.get("tuned"), ms.get("untuned")),
            **tuning,
        }
        resident = {
            "model": self.name,
            **{label: ms.get(f"{label} resident") for label in ("graph", "untuned", "tuned")},
            "over graph": ratio(ms.get("graph resident"), ms.get(f"{best} resident")),
            "launches": len(profile.kernels) if profile else None,
            "in kernels": profile.kernel_ms if profile else None,
        }
        return Result(case, end_to_end, resident)

    def _peers(self, case: Case) -> dict[str, Callable[[], object]]:
        import torch_peers

        feeds, expected, precision = self.feeds[case.batch], self.expected[case.batch], case.precision
        runners: dict[str, Callable[[], object]] = {}
        if precision in self.modules:
            plain, optimised = self.modules[precision]
            with self.failures.recorded(f"{self.name}, {case}, eager"):
                runners["eager"] = checked(torch_peers.eager(plain, feeds, precision), expected, precision)
            with self.failures.recorded(f"{self.name}, {case}, graph"):
                replay = torch_peers.Replay(optimised, feeds, precision)
                runners |= {"graph": checked(replay, expected, precision), "graph resident": replay.resident}
        if self.options.tinygrad and precision == "fp32":
            with self.failures.recorded(f"{self.name}, {case}, tinygrad"):
                runners["tinygrad"] = checked(peers.tinygrad(self.path, feeds), expected)
        return runners


def _resident(session: clinfer.Session, feeds: Feeds) -> Callable[[], None]:
    context = session.context
    assert context is not None
    inputs = {name: DeviceArray(context.upload(array), array.shape, array.dtype) for name, array in feeds.items()}

    def run() -> None:
        outputs = session.run(inputs, on_device=True)
        context.wait()
        for output in outputs.values():
            output.buffer.release()

    run()
    return run


def work(name: str, options: Options, parent: Connection) -> None:
    """Each model has a process, so that one that brings the driver down loses only its own rows."""
    failures, contest = Failures(), None
    with failures.recorded(name):
        contest = Contest(name, options, failures)
    parent.send(READY)
    parent.recv()
    for case in cases(options):
        if contest:
            with failures.recorded(f"{name}, {case}"):
                parent.send(contest.measure(case))
        parent.send(failures)
        failures.clear()
    parent.send(DONE)


def _turn(worker: Connection) -> Iterator[Result | Failures]:
    try:
        worker.send(START)
        yield from iter(worker.recv, DONE)
    except (EOFError, OSError):
        raise ChildProcessError("its process died") from None


def gather(options: Options, failures: Failures) -> Iterator[Result]:
    """The workers export, load and compile side by side. Then each has the machine to itself."""
    spawner, workers = multiprocessing.get_context("spawn"), {}
    for name in options.models:
        ours, theirs = spawner.Pipe()
        process = spawner.Process(target=work, args=(name, options, theirs), daemon=True)
        process.start()
        theirs.close()
        workers[name] = process, ours
    for _, pipe in workers.values():
        with suppress(EOFError):  # Reported in its turn.
            pipe.recv()
    for name, (process, pipe) in workers.items():
        with failures.recorded(name):
            for message in _turn(pipe):
                if isinstance(message, Result):
                    yield message
                else:
                    failures += message
        # Tearing down a CUDA context would disturb the next one's timing, and can take long.
        process.kill()
        process.join()


def main() -> None:
    parser = harness.make_parser(__doc__, ["onnx"], device="gpu")
    harness.add_tuning(parser)
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tinygrad", action="store_true", help="also time tinygrad on OpenCL, in fp32; it needs clang")
    options, device = harness.parse(parser)
    weights = "seeded" if options.seeded else "pretrained"
    packages = ["torch", "onnxruntime", *["tinygrad"] * options.tinygrad]
    print_setting(device, packages, weights=weights, tuning=options.tuning, family=options.family)

    failures, results = Failures(), []
    for result in gather(options, failures):
        results.append(result)
        note_row({"case": str(result.case), **result.end_to_end})
    for case in cases(options):
        found = {result.end_to_end["model"]: result for result in results if result.case == case}
        rows = [found.get(name) or Result(case, {"model": name}, {"model": name}) for name in options.models]
        print_table(f"{case}, NumPy in to NumPy out, in ms; ratios are of speed:", [row.end_to_end for row in rows])
        print_table(f"{case}, inputs and outputs on the device, in ms:", [row.resident for row in rows])
    failures.exit()


if __name__ == "__main__":
    main()
