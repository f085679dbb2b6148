"""`clinfer compare`."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from clinfer.backends.names import parse_backends
from clinfer.cli import spelling
from clinfer.cli.array_files import load_arrays
from clinfer.cli.inputs import gather_inputs
from clinfer.cli.options import AsJson, InputOptions, SessionOptions
from clinfer.cli.terminal import heading, note, number, print_json, progress_bar, say, table, word
from clinfer.diagnosis import comparison
from clinfer.diagnosis.comparison import Comparison, Divergence, Setup
from clinfer.diagnosis.differences import Difference
from clinfer.errors import OptionError
from clinfer.formats import load_model
from clinfer.graph import Layer

ROWS_AROUND = 4
"""Of the first kernel that diverges."""


def _against(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Baseline (by default the NumPy reference)")


@dataclass(frozen=True)
class BaselineOptions:
    against_backends: Annotated[str | None, _against("The same run on other back ends.", "A,B")] = None
    against_precision: Annotated[Literal["fp32", "fp16"] | None, _against("In another precision.", "fp32|fp16")] = None
    against_device: Annotated[str | None, _against("On another device.", "DEVICE")] = None
    against_family: Annotated[str | None, _against("With another family of kernels.", "NAME")] = None
    against_file: Annotated[Path | None, _against("Outputs that 'clinfer run -o' saved.", "FILE")] = None


_Tolerance = typer.Option(help="The largest error that passes: 1e-4, or 1e-2 with fp16.", min=0, metavar="X")
_Layers = typer.Option("--layers", help="List every kernel's error, even if the outputs agree.")


def compare(
    options: SessionOptions,
    inputs: InputOptions,
    baseline: BaselineOptions,
    tolerance: Annotated[float | None, _Tolerance] = None,
    layers: Annotated[bool, _Layers] = False,
    to_json: AsJson = False,
) -> None:
    """Compare a run with a baseline, and name the first layer that diverges."""
    own = {
        "device": options.device,
        "precision": options.precision,
        "backends": _names(options.backends),
        "tuning_file": options.tuner_file,
        "threads": options.threads,
        "keep_fp32": options.keep_fp32 or (),
        "signature": options.signature,
        "family": options.family,
    }
    other = _changed(own, baseline)
    saved = load_arrays(baseline.against_file) if baseline.against_file else {}
    feeds = gather_inputs(load_model(options.model, options.signature).inputs, inputs)
    note(f"Run: {_spelt(own)}")
    note(f"Baseline: {baseline.against_file or _spelt(other)}")
    with progress_bar() as progress:
        run, against = (Setup(each | {"progress": progress}) for each in (own, other))
        result = comparison.compare(
            options.model, feeds, run, saved if baseline.against_file else against, tolerance, layers
        )
    if to_json:
        print_json(_as_data(result))
    else:
        _show(result, layers, options.precision == "fp16")
    if not result.agrees:
        raise typer.Exit(1)


def _names(backends: str) -> list[str]:
    return [name.strip() for name in backends.split(",") if name.strip()]


def _changed(own: dict[str, Any], baseline: BaselineOptions) -> dict[str, Any]:
    changes = {name.removeprefix("against_"): value for name, value in vars(baseline).items() if value is not None}
    if changes.pop("file", None) and changes:
        raise OptionError("--against-file is the whole baseline, so it takes no other --against option")
    if "backends" in changes or not changes:
        changes["backends"] = _names(changes.get("backends", "reference"))
        if parse_backends(changes["backends"]).device is None:
            return {"signature": own["signature"], **changes}
    if "device" in changes:
        changes = {"threads": None, "family": None} | changes
    return own | changes | ({"keep_fp32": ()} if changes.get("precision") == "fp32" else {})


def _spelt(options: dict[str, Any]) -> str:
    parts = [",".join(options["backends"]), options.get("precision", "fp32")]
    return ", ".join(parts + [f"{name} {options[name]}" for name in ("device", "family") if options.get(name)])


def _as_data(result: Comparison) -> dict[str, Any]:
    def judged(difference: Difference) -> dict[str, Any]:
        return {"agrees": difference.error <= result.tolerance, **asdict(difference)}

    found = result.divergence
    kernels = [
        {"layers": [layer.name for layer in each.layers], "shape": each.shape, "dtype": each.dtype}
        | {"schedule": each.schedule, **judged(each.difference)}
        for each in result.stored
    ]
    return {
        "agrees": result.agrees,
        "tolerance": result.tolerance,
        "outputs": {name: judged(each) for name, each in result.outputs.items()},
        "divergence": found
        and {"side": found.side, "cause": found.cause, "layers": [each.name for each in found.layers]},
        "kernels": kernels,
        "keep_fp32": result.keep_fp32,
        "error_when_kept": result.error_when_kept,
    }


def _show(result: Comparison, every_layer: bool, half: bool) -> None:
    def cells(difference: Difference) -> tuple[str, ...]:
        verdict = "ok" if difference.error <= result.tolerance else "DIFFERS"
        return f"{difference.error:.1e}", verdict, difference.note

    heading("Outputs, against the baseline")
    table(["output", number("error"), word(""), ""], [(name, *cells(each)) for name, each in result.outputs.items()])
    found, stored = result.divergence, list(enumerate(result.stored, 1))
    if found and not every_layer:
        first = next((place for place, each in stored if each is found.first), 0)
        stored = [(place, each) for place, each in stored if first and abs(place - first) <= ROWS_AROUND]
    if stored:
        part = (
            "" if len(stored) == len(result.stored) else f" ({len(stored)} of {len(result.stored)}; --layers for all)"
        )
        heading(f"What the {found.side if found else 'run'}'s kernels stored, against NumPy{part}")
        rows = [
            (str(place), _abridged(each.layers), f"{each.dtype}{spelling.shape(each.shape)}", *cells(each.difference))
            for place, each in stored
        ]
        table([number("#"), "layers", "tensor", number("error"), word(""), ""], rows)
    if found is None:
        heading(f"The outputs agree within {result.tolerance:g}.")
        return
    heading(_verdict(found))
    if found.first:
        say(f"Its kernel's schedule is: {found.first.schedule}")
    if result.keep_fp32:
        say(f"With these options the largest error is {result.error_when_kept:.1e}, within {result.tolerance:g}:")
        say("  " + " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in result.keep_fp32))
    elif half and found.side == "run":
        say("Keeping layers in fp32 does not help.")


def _abridged(layers: Sequence[Layer]) -> str:
    return _listed(layers) if len(layers) <= 3 else f"{layers[0]}, {len(layers) - 2} more, {layers[-1]}"


def _listed(layers: Sequence[Layer]) -> str:
    return ", ".join(map(str, layers)) or "an unnamed layer"


def _verdict(found: Divergence) -> str:
    layers, first = _listed(found.layers), f"The {found.side} first diverges at {_listed(found.layers)}"
    return {
        "kernel": f"{first}.",
        "fused": f"{first}, and only when these are fused: --backends layered avoids it.",
        "rewrite": f"{first}, whose meaning a rewrite of the graph changed.",
        "output": f"The outputs first differ at {layers}, though no kernel is beyond the tolerance of NumPy.",
        "saved": f"The outputs first differ at {layers}. The run agrees with NumPy: is the file of the same inputs?",
        "reuse": f"The {found.side} changes when no tensors share memory, or from run to run: try --no-reuse-tensors.",
    }[found.cause]
