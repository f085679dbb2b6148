"""The options that the benchmarks share, and clinfer sessions made from them."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from architectures import ARCHITECTURES
from checks import Runner
from model_cache import Feeds
from models import MODELS
from others import OTHERS
from quantized import QUANTIZED
from relatives import RELATIVES
from report import Failures, Row, print_setting, print_table

import clinfer
from clinfer.opencl import Context, Device, DeviceArray
from clinfer.tuning import LEVELS

__all__ = [
    "CATALOGUE",
    "Options",
    "add_tuning",
    "against_litert",
    "limit_for",
    "make_parser",
    "no_results",
    "parse",
    "resident",
    "runner",
    "tuned",
    "untuned",
]

Options = argparse.Namespace

CATALOGUE = MODELS | OTHERS | RELATIVES | ARCHITECTURES | QUANTIZED
_ONNX = ["mobilenetv2", "resnet50", "vit", "minilm"]
_MEDIAPIPE = ["face-detection", "face-landmark", "hand-landmark", "selfie-segmentation"]
GROUPS = {
    "onnx": _ONNX,
    "others": list(OTHERS),
    "mediapipe": _MEDIAPIPE,
    "main": [*_ONNX, *_MEDIAPIPE],
    "relatives": list(RELATIVES),
    "fp32": [*_ONNX, *_MEDIAPIPE, "resnet8", "vww"],
    "int8": [name for name in MODELS if name.endswith("-int8")],
    "qdq": list(QUANTIZED),
    "set": list(MODELS),
    "architectures": list(ARCHITECTURES),
}


def limit_for(name: str, precision: str = "fp32") -> str:
    """Which of the limits in `checks` holds for a model."""
    return "qdq" if name in QUANTIZED else precision


def make_parser(
    description: str | None, models: Sequence[str], device: str, known: Collection[str] = CATALOGUE
) -> argparse.ArgumentParser:
    epilog = f"groups: {', '.join(GROUPS)}. " * (known is CATALOGUE) + f"models: {', '.join(known)}."
    parser = argparse.ArgumentParser(description=description, epilog=epilog)
    parser.add_argument("--models", nargs="+", default=models, help=f"models or groups (default: {' '.join(models)})")
    parser.add_argument("--seeded", action="store_true", help="seeded weights for the ONNX models: no download")
    parser.add_argument("--device", default=device, help=f"as for Session (default: {device})")
    parser.add_argument("--threads", type=int, help="for a CPU device, and its peers (default: all)")
    parser.add_argument("--family", help="force a kernel family")
    return parser


def add_tuning(parser: argparse.ArgumentParser, level: str = "rapid") -> None:
    parser.add_argument("--tuning", choices=["none", *LEVELS], default=level, help=f"(default: {level})")
    parser.add_argument("--tuning-budget", type=float, metavar="SECONDS", help="for each model and shape")
    parser.add_argument(
        "--tuning-file", type=Path, help="keep the results; with `--tuning none`, only use them (default: start afresh)"
    )


def parse(parser: argparse.ArgumentParser, known: Collection[str] = CATALOGUE) -> tuple[Options, Device]:
    """The options, with groups of models spelt out, and the device that they select."""
    options = parser.parse_args()
    options.models = list(dict.fromkeys(name for given in options.models for name in GROUPS.get(given, [given])))
    if unknown := [name for name in options.models if name not in known]:
        parser.error(f"no model or group is named {', '.join(unknown)}")
    try:
        with Context(options.device, threads=options.threads) as context:
            return options, context.device
    except clinfer.Error as error:
        parser.error(str(error))


def against_litert(
    description: str | None, models: Collection[str], measure: Callable[[str, Options, Path], Row], title: str
) -> None:
    """The whole of a benchmark whose `measure` writes each TFLite model into a folder, and times it beside LiteRT."""
    parser = make_parser(description, list(models), device="cpu", known=models)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each runtime in each round")
    options, device = parse(parser, models)
    print_setting(device, ["ai-edge-litert"], family=options.family)
    failures = Failures()
    with tempfile.TemporaryDirectory() as folder:
        rows = failures.rows(options.models, lambda name: measure(name, options, Path(folder)))
    print_table(title, rows)
    failures.exit()


def _open(path: Path, options: Options, **settings: Any) -> clinfer.Session:
    """With no layer on the host."""
    return clinfer.Session(
        path, options.device, backends=["fused"], threads=options.threads, family=options.family, **settings
    )


@contextmanager
def no_results() -> Iterator[Path]:
    """An empty tuning file, to stand in for the user's own."""
    with tempfile.TemporaryDirectory() as folder:
        empty = Path(folder) / "tuning.csv"
        empty.touch()
        yield empty


def untuned(path: Path, options: Options, **settings: Any) -> clinfer.Session:
    with no_results() as empty:
        return _open(path, options, tuning_file=empty, **settings)


def tuned(path: Path, feeds: Feeds, options: Options, **settings: Any) -> tuple[clinfer.Session | None, Row]:
    """A session on tuned kernels, if any were asked for, and cells that tell what tuning took, compiling included."""
    if options.tuning == "none":
        stored = options.tuning_file
        return (_open(path, options, tuning_file=stored, **settings) if stored else None), {}
    with no_results() as empty:
        file = options.tuning_file or empty
        start = time.perf_counter()
        with _open(
            path, options, tuning=options.tuning, tuning_budget=options.tuning_budget, tuning_file=file, **settings
        ) as session:
            session.run(feeds)
            postponed = len(session.tuner.postponed) if session.tuner else 0
            spent = {"tuning, s": time.perf_counter() - start, "kernels left untuned": postponed or None}
        # What is timed is what the next process would get from the file.
        return _open(path, options, tuning_file=file, **settings), spent


def runner(session: clinfer.Session, feeds: Feeds) -> Runner:
    return lambda: list(session.run(feeds).values())


def resident(session: clinfer.Session, feeds: Feeds) -> Callable[[], None]:
    """A run whose inputs and outputs stay on the device."""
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
