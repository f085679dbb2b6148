"""Describes a PyTorch network as a benchmark model, exported by either of PyTorch's ONNX exporters."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from model_cache import BenchmarkModel, Feeds

if TYPE_CHECKING:
    import torch

__all__ = ["Exporter", "FreeAxes", "exported", "network"]

Exporter = Literal["dynamo", "torchscript"]
# The name of each free axis, by the name of its input or output.
FreeAxes = Mapping[str, dict[int, str]]


def network(module: str, builder: str, **options: object) -> Callable[[], torch.nn.Module]:
    """Calls `module.builder(**options)` later, so that a catalogue can be imported without PyTorch."""

    def build() -> torch.nn.Module:
        import torch

        function: Callable[..., torch.nn.Module] = getattr(importlib.import_module(module), builder)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return function(**options).eval().requires_grad_(False)

    return build


def exported(
    name: str,
    make_module: Callable[[], torch.nn.Module],
    make_feeds: Callable[..., Feeds],
    *,
    exporter: Exporter,
    inputs: FreeAxes,
    outputs: FreeAxes,
    opset: int | None = None,
) -> BenchmarkModel:
    """`inputs` and `outputs` name every input and output, in order, with its free axes."""

    def write(path: Path) -> None:
        import torch

        # The dynamo exporter takes an extent of 1 for a constant.
        batch = 2 if any(0 in axes for axes in inputs.values()) else 1
        feeds = make_feeds(np.random.default_rng(0), batch)
        example = tuple(torch.from_numpy(feeds[input_name]) for input_name in inputs)
        dynamo = exporter == "dynamo"
        module = make_module()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                example,
                str(path),
                input_names=list(inputs),
                output_names=list(outputs),
                opset_version=opset,
                dynamo=dynamo,
                external_data=dynamo,
                dynamic_shapes=tuple(inputs.values()) if dynamo else None,
                dynamic_axes=None if dynamo else {**inputs, **outputs},
                verbose=False,
            )

    return BenchmarkModel(name, "onnx", write, make_feeds, make_module)
