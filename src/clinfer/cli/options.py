"""The options that commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from clinfer.errors import OptionError
from clinfer.tuning import Level, Mode

Pixels = Literal["unit", "signed", "raw", "imagenet"]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
NO_QUIRKS_HELP = "Keep to what the OpenCL specification promises."


class _Default(str):
    """A default that is not passed on, since a compiled file may have another."""


_BACKENDS: Any = _Default("fused,reference")
_PRECISION: Any = _Default("fp32")


def _option(panel: str, description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel, **settings)


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _state(given: list[str] | None) -> str | dict[str, str] | None:
    if not given or given == ["auto"]:
        return "auto" if given else None
    if not all("=" in each for each in given):
        raise OptionError(f"--state takes either auto or pairs of INPUT=OUTPUT, not {' and '.join(given)}")
    return dict(each.split("=", 1) for each in given)


_SESSION, _INPUTS, _PICTURES, _TUNER = "Device and back ends", "Inputs", "Pictures", "Tuning"


@dataclass(frozen=True)
class DeviceOptions:
    """The options that say where a model runs, and with which kernels."""

    device: Annotated[
        str,
        _option(
            _SESSION,
            "auto, gpu, cpu, an index from 'clinfer devices', part of a name, or a driver's library.",
            "--device",
            "-d",
        ),
    ] = "auto"
    backends: Annotated[
        str, _option(_SESSION, "By preference, from fused, layered, reference (or Arm NN's names).", metavar="A,B")
    ] = _BACKENDS
    precision: Annotated[
        Literal["fp32", "fp16", "bf16"], _option(_SESSION, "How tensors are stored; bf16 is for a CPU's products.")
    ] = _PRECISION
    keep_fp32: Annotated[
        list[str] | None, _option(_SESSION, "A layer to keep in fp32; repeatable.", metavar="LAYER")
    ] = None
    threads: Annotated[int | None, _option(_SESSION, "For a CPU device; 0 means all.", metavar="N")] = None
    family: Annotated[str | None, _option(_SESSION, "Force a family of kernels.", metavar="NAME")] = None
    tuner_file: Annotated[Path | None, _option(_TUNER, "Instead of the one in the user's cache.")] = None
    no_quirks: Annotated[bool, _option(_SESSION, NO_QUIRKS_HELP, "--no-quirks")] = False

    def keywords(self) -> dict[str, Any]:
        """For `Session`."""
        same = {name: getattr(self, name) for name in ("device", "threads", "family")}
        given = {name: value for name, value in self.arithmetic().items() if type(getattr(self, name)) is not _Default}
        others = {"keep_fp32": self.keep_fp32 or (), "tuning_file": self.tuner_file, "quirks": not self.no_quirks}
        return same | given | others

    def arithmetic(self) -> dict[str, Any]:
        """The precision and the back ends, given or not."""
        return {"precision": str(self.precision), "backends": split_names(self.backends)}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(DeviceOptions):
    """The model, and the options that go to its `Session`."""

    model: Annotated[
        str, typer.Argument(help="An ONNX, TFLite or compiled file, or hf://owner/repo/path.", metavar="MODEL")
    ]
    signature: Annotated[str | None, _option(_SESSION, "One of a TFLite model's.", metavar="NAME")] = None
    state: Annotated[
        list[str] | None,
        _option(_SESSION, "Keep state between runs: auto, or pairs; repeatable.", metavar="auto|INPUT=OUTPUT"),
    ] = None

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"signature": self.signature, "state": _state(self.state)}


NoReuseTensors = Annotated[bool, _option(_SESSION, "Give each tensor memory of its own.", "--no-reuse-tensors")]


@dataclass(frozen=True)
class MemoryOptions:
    """The switches that turn off the sharing of memory."""

    no_share_scratch: Annotated[
        bool, _option(_SESSION, "Give each executable scratch memory of its own.", "--no-share-scratch")
    ] = False
    no_reuse_tensors: NoReuseTensors = False


_Level = Annotated[Level | None, _option(_TUNER, "rapid (the default), normal or exhaustive.", metavar="LEVEL")]
_Budget = Annotated[
    float | None, _option(_TUNER, "The most time to spend on tuning each size class.", metavar="SECONDS")
]


@dataclass(frozen=True)
class EffortOptions:
    """The options that say how hard to tune."""

    tuner_level: _Level = None
    tuner_budget: _Budget = None


@dataclass(frozen=True)
class TunerOptions:
    """The options that say whether to tune, and how hard."""

    tuner_mode: Annotated[
        Mode | None,
        _option(_TUNER, "use (the default), or update, which a level or a budget implies.", metavar="MODE"),
    ] = None
    tuner_level: _Level = None
    tuner_budget: _Budget = None

    def effort(self) -> EffortOptions | None:
        """None if stored results are only to be used."""
        asked = self.tuner_level is not None or self.tuner_budget is not None
        if asked and self.tuner_mode == "use":
            raise OptionError("--tuner-mode use measures nothing, so it takes no --tuner-level or --tuner-budget")
        updates = asked or self.tuner_mode == "update"
        return EffortOptions(self.tuner_level, self.tuner_budget) if updates else None


@dataclass(frozen=True)
class InputOptions:
    """The input files, and the options that say how inputs are made."""

    files: Annotated[
        list[str] | None,
        typer.Argument(
            help="Pictures, .npy or .npz files; for 'run', also a folder. With none, inputs are seeded.",
            metavar="[NAME=]FILE",
        ),
    ] = None
    dim: Annotated[
        list[str] | None, _option(_INPUTS, "Pin or bound a free dimension; repeatable.", metavar="NAME=N|LOW:HIGH")
    ] = None
    shape: Annotated[
        list[str] | None, _option(_INPUTS, "Set an input's whole shape; repeatable.", metavar="NAME=N,N")
    ] = None
    seed: Annotated[int | None, _option(_INPUTS, "For seeded inputs.", min=0, metavar="N")] = None
    size: Annotated[
        str | None, _option(_PICTURES, "Resize to this, where the model leaves it free.", metavar="N|WxH")
    ] = None
    crop: Annotated[bool, _option(_PICTURES, "Cut to the centre instead of stretching.", "--crop")] = False
    bgr: Annotated[bool, _option(_PICTURES, "Give blue first, as OpenCV does.", "--bgr")] = False
    pixels: Annotated[
        Pixels | None,
        _option(_PICTURES, "unit (0 to 1; the default), signed (-1 to 1), raw or imagenet.", metavar="RANGE"),
    ] = None
    mean: Annotated[str | None, _option(_PICTURES, "Subtract from pixels of 0 to 255.", metavar="X|R,G,B")] = None
    scale: Annotated[str | None, _option(_PICTURES, "Then multiply by, such as 1/255.", metavar="X|R,G,B")] = None

    def for_pictures(self) -> list[str]:
        """Those given of the options that only a picture can honour."""
        return [f"--{name}" for name in ("size", "crop", "bgr", "pixels", "mean", "scale") if getattr(self, name)]


@dataclass(frozen=True)
class FrameOptions:
    """The options that compile the way from a camera's frame into the model, with those for pictures."""

    frame: Annotated[
        list[str] | None,
        _option(_PICTURES, "Take uint8 frames of any size: rgb, bgr, rgba, bgra or grey.", metavar="[NAME=]CHANNELS"),
    ] = None
    letterbox: Annotated[bool, _option(_PICTURES, "Keep the whole frame, between bars.", "--letterbox")] = False
    fill: Annotated[str | None, _option(_PICTURES, "The bars' colour; 114 by default.", metavar="X|R,G,B")] = None
    zoom: Annotated[float | None, _option(_PICTURES, "With --crop, cut closer by this factor.", metavar="X")] = None
    no_antialias: Annotated[
        bool, _option(_PICTURES, "Read only four pixels for each, as OpenCV does.", "--no-antialias")
    ] = False


@dataclass(frozen=True)
class PngOptions:
    """The options that say how an output is saved as a picture."""

    png: Annotated[bool, _option(_PICTURES, "For many files, save pictures instead of .npz files.", "--png")] = False
    png_of: Annotated[
        str | None, _option(_PICTURES, "The output to save as PNG; else the first that can be.", metavar="OUTPUT")
    ] = None
    png_as: Annotated[
        Literal["picture", "classes"] | None,
        _option(_PICTURES, "picture or classes, where the output's shape misleads.", metavar="KIND"),
    ] = None
