"""A text model on an NVIDIA GPU with a new shape at every call, against eager PyTorch and against pinned sessions."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import median

import harness
import numpy as np
import peers
from checks import Runner, require_close
from harness import CATALOGUE, Options
from report import Row, print_setting, print_table, ratio

from clinfer.session import internals

BATCHES, LENGTHS = (1, 8), (5, 200)
CHECKED = 8


def mean_ms(runs: Sequence[Runner]) -> float:
    start = time.perf_counter()
    for run in runs:
        run()
    return 1e3 * (time.perf_counter() - start) / len(runs)


def in_turns(passes: dict[str, Callable[[int], Sequence[Runner]]], rounds: int, warm: bool = False) -> dict[str, float]:
    """The median, over the rounds, of each one's mean time for a call. If `warm`, each pass follows an untimed one."""
    times = [
        {name: [mean_ms(runs_of(turn)) for _ in range(1 + warm)][-1] for name, runs_of in passes.items()}
        for turn in range(rounds)
    ]
    return {name: median(each[name] for each in times) for name in passes}


def measure(name: str, precision: str, options: Options) -> Row:
    import torch
    import torch_peers

    torch_peers.configure()
    # cuDNN's attention builds a plan for each new shape, which would take the peer over ten times as long.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, random = CATALOGUE[name], np.random.default_rng(0)
    path = model.path(seeded=options.seeded)
    module = torch_peers.plain(model.torch_module(seeded=options.seeded), precision)
    every = [
        (batch, length) for batch in range(BATCHES[0], BATCHES[1] + 1) for length in range(LENGTHS[0], LENGTHS[1] + 1)
    ]
    shapes = [every[at] for at in random.permutation(len(every))[: options.calls * (options.rounds + 1)]]
    feeds = [model.feeds(batch, seed, length=length) for seed, (batch, length) in enumerate(shapes)]

    start = time.perf_counter()
    with ExitStack() as stack:
        ranges = {"batch_size": BATCHES, "sequence_length": LENGTHS}
        free = stack.enter_context(harness.untuned(path, options, precision=precision, dims=ranges))
        free.prepare()
        preparing, engine = time.perf_counter() - start, internals(free)[1]
        executables = engine.loaded
        ours = [harness.runner(free, each) for each in feeds]
        eager = [torch_peers.eager(module, each, precision) for each in feeds]
        for at in range(CHECKED):
            for run in ours[at], eager[at]:
                require_close(run(), peers.oracle(path, feeds[at]), precision)
        mean_ms([*ours[: options.calls], *eager[: options.calls]])

        def unseen(runs: list[Runner]) -> Callable[[int], Sequence[Runner]]:
            return lambda turn: runs[(turn + 1) * options.calls :][: options.calls]

        ms = in_turns({"eager": unseen(eager), "clinfer": unseen(ours)}, options.rounds)
        # Each shape has a session of its own that repeats it, while the other session changes shape at every call.
        sample: dict[str, Callable[[int], Sequence[Runner]]] = {"free": lambda turn: ours[: options.pinned] * 5}
        for (batch, length), given in zip(shapes[: options.pinned], feeds, strict=False):
            dims = {"batch_size": batch, "sequence_length": length}
            session = stack.enter_context(harness.untuned(path, options, precision=precision, dims=dims))
            run = harness.runner(session, given)
            require_close(run(), peers.oracle(path, given), precision)
            sample[str(dims)] = lambda turn, run=run: [run] * 20
        free_ms, *pinned = in_turns(sample, 3 * options.rounds, warm=True).values()
        assert engine.loaded == executables, "a shape within the ranges was compiled after prepare"
    return {
        "model": f"{name}, {precision}",
        **ms,
        "over eager": ratio(ms["eager"], ms["clinfer"]),
        "sample": free_ms,
        "sample, pinned": float(np.mean(pinned)),
        "time over pinned": ratio(free_ms, float(np.mean(pinned))),
        "executables": executables,
        "prepare, s": preparing,
    }


def main() -> None:
    parser = harness.make_parser(__doc__, ["minilm"], device="gpu")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp16"])
    parser.add_argument("--calls", type=int, default=100, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pinned", type=int, default=12, help="the shapes that also get a pinned session")
    options, device = harness.parse(parser)
    print_setting(device, ["torch", "onnxruntime"], family=options.family)
    rows = [measure(name, precision, options) for name in options.models for precision in options.precisions]
    print_table(f"Batches of {BATCHES} and lengths of {LENGTHS}, NumPy in to NumPy out, in ms a call:", rows)


if __name__ == "__main__":
    main()
