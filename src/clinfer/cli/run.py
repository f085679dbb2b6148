"""`clinfer run`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from clinfer.cli import spelling
from clinfer.cli.inputs import gather_inputs
from clinfer.cli.opening import opened
from clinfer.cli.options import InputOptions, MemoryOptions, SessionOptions, TunerOptions
from clinfer.cli.saving import check_destination, save_arrays
from clinfer.cli.terminal import heading, say
from clinfer.errors import OptionError
from clinfer.graph import Array, Quantization

_Output = typer.Option("--output", "-o", help="Save the outputs as .npz, or a single one as .npy.", dir_okay=False)


def run(
    options: SessionOptions,
    inputs: InputOptions,
    memory: MemoryOptions,
    tuner: TunerOptions,
    output: Annotated[Path | None, _Output] = None,
    top: Annotated[int, typer.Option(help="How many of each output's largest values to show.", min=0, metavar="N")] = 5,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    check_destination(output)
    if output and output.suffix.lower() not in (".npz", ".npy"):
        raise OptionError(f"--output takes a file that ends in .npz or .npy, not {output}")
    with opened(options, memory, tuner.effort()) as session:
        results = session.run(gather_inputs(session.inputs, inputs))
    arrays = dict(pair for name, value in results.items() for pair in _arrays(name, value))
    quantizations = {info.name: info.quantization for info in session.outputs}
    for name, array in arrays.items():
        heading(f"{name}: {array.dtype}{spelling.shape(array.shape)}")
        for line in summary(array, quantizations.get(name), top):
            say(f"  {line}")
    if output:
        save_arrays(output, arrays)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """ONNX also has sequences, maps and optionals."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(f"{name}/{key}", item)
    elif value is not None:
        yield name, np.asarray(value)


def summary(array: Array, quantization: Quantization | None, top: int) -> Iterator[str]:
    if not array.size:
        yield "empty"
        return
    if array.dtype.kind in "OSUc":
        yield ", ".join(map(str, array.flat[:top])) + (", ..." if array.size > top else "")
        return
    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    if finite.size > 1:
        yield f"min {finite.min():.6g}, max {finite.max():.6g}, mean {finite.mean():.6g}, std {finite.std():.6g}"
    if finite.size < values.size:
        yield f"{np.isnan(values).sum():,} NaN, {np.isinf(values).sum():,} infinite"
    largest = np.argsort(-values, kind="stable")[:top]
    places = [spelling.shape([int(index) for index in np.unravel_index(each, array.shape)]) for each in largest]
    for position, place in zip(largest, places, strict=True):
        text = str(array.flat[position]) if array.dtype.kind in "iub" else f"{values[position]:.6g}"
        if quantization and len(quantization.scales) == 1:
            text += f" (stands for {(values[position] - quantization.zero_points[0]) * quantization.scales[0]:.4g})"
        yield f"{place:{max(map(len, places))}}  {text}" if array.ndim else text
