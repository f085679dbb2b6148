"""`clinfer compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from clinfer.cli.comparison_report import as_json, show
from clinfer.cli.inputs.array_files import load_arrays
from clinfer.cli.inputs.extents import session_dims
from clinfer.cli.inputs.gathering import gather_inputs
from clinfer.cli.options import AsJson, InputOptions, ModelOptions, split_names
from clinfer.cli.terminal import complain, note, print_json, progress_bar
from clinfer.compiler.backends import parse_backends
from clinfer.diagnosis import comparison
from clinfer.diagnosis.comparison import Setup
from clinfer.engine.opening import open_model
from clinfer.engine.variables import with_state
from clinfer.errors import OptionError


def _against(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Baseline (by default the NumPy reference)")


@dataclass(frozen=True)
class BaselineOptions:
    """The options that say how the baseline differs from the run."""

    against_backends: Annotated[str | None, _against("The same run on other back ends.", "A,B")] = None
    against_precision: Annotated[
        Literal["fp32", "fp16", "bf16"] | None, _against("In another precision.", "fp32|fp16|bf16")
    ] = None
    against_device: Annotated[str | None, _against("On another device.", "DEVICE")] = None
    against_family: Annotated[str | None, _against("With another family of kernels.", "NAME")] = None
    against_file: Annotated[Path | None, _against("Outputs that 'clinfer run -o' saved.", "FILE")] = None


_Tolerance = typer.Option(help="The largest error that passes: 1e-4, or 1e-2 with fp16.", min=0, metavar="X")
_Layers = typer.Option("--layers", help="List every kernel's error, even if the outputs agree.")


def compare(
    options: ModelOptions,
    inputs: InputOptions,
    baseline: BaselineOptions,
    tolerance: Annotated[float | None, _Tolerance] = None,
    layers: Annotated[bool, _Layers] = False,
    to_json: AsJson = False,
) -> None:
    """Compare a run with a baseline, and name the first layer that diverges."""
    model = open_model(options.model, options.signature)
    if model.compiled:
        raise OptionError(
            "compare needs the model's layers, and a compiled file holds only its kernels. Save the file's outputs "
            "with `clinfer run -o`, and give them to `clinfer compare MODEL --against-file`"
        )
    own = options.keywords() | options.arithmetic() | {"dims": session_dims(inputs)}
    other = _changed(own, baseline)
    saved = load_arrays(baseline.against_file) if baseline.against_file else {}
    feeds = gather_inputs(with_state(model, own["state"]).inputs, inputs)
    with progress_bar() as progress:
        run, against = (Setup(each | {"progress": progress}) for each in (own, other))
        result = comparison.compare(
            options.model, feeds, run, saved if baseline.against_file else against, tolerance, layers
        )
    ran = _spelt(own, result.devices["run"])
    stood = baseline.against_file or _spelt(other, result.devices["baseline"])
    note(f"Run: {ran}")
    note(f"Baseline: {stood}")
    if ran == stood:
        complain("warning", "the baseline is the same as the run, so this shows only that results repeat")
    if to_json:
        print_json(as_json(result))
    else:
        show(result, layers, options.precision == "fp16")
    if not result.agrees:
        raise typer.Exit(1)


def _changed(own: dict[str, Any], baseline: BaselineOptions) -> dict[str, Any]:
    changes = {name.removeprefix("against_"): value for name, value in vars(baseline).items() if value is not None}
    if changes.pop("file", None) and changes:
        raise OptionError("--against-file is the whole baseline, so it takes no other --against option")
    if "backends" in changes or not changes:
        changes["backends"] = split_names(changes.get("backends", "reference"))
        if parse_backends(changes["backends"]).device is None:
            return {"signature": own["signature"], "state": own["state"], **changes}
    if "device" in changes:
        changes = {"threads": None, "family": None} | changes
    return own | changes | ({"keep_fp32": ()} if changes.get("precision") == "fp32" else {})


def _spelt(options: dict[str, Any], device: str | None) -> str:
    if device is None:
        return "NumPy on the host"
    family = f", {options['family']} kernels" if options["family"] else ""
    return f"{','.join(options['backends'])}, {options['precision']}{family}, on {device}"
