"""Compiles for a device that is not here. No driver is asked anything."""

import os
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

from clinfer.choices import Choices, refuse
from clinfer.compiled.model import NO_MODEL, CompiledModel
from clinfer.engine.dims import pinned
from clinfer.engine.engine import Engine
from clinfer.engine.opening import open_model
from clinfer.engine.saving import compile_all
from clinfer.engine.trials import TRIALS
from clinfer.formats import ModelSource
from clinfer.opencl import Context
from clinfer.opencl.description import described_device
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.global_barrier import GLOBAL_BARRIER
from clinfer.opencl.quirks.in_process import IN_PROCESS
from clinfer.opencl.quirks.inline_ptx import INLINE_PTX
from clinfer.opencl.quirks.large_groups import LARGE_GROUPS
from clinfer.opencl.quirks.large_local_memory import LARGE_LOCAL_MEMORY
from clinfer.opencl.quirks.quirk import Quirk
from clinfer.opencl.quirks.wgmma import WGMMA
from clinfer.targets.recognition import described_target
from clinfer.tuning import Tuner

_PRESUMED = CLANG_EXTENSIONS, IN_PROCESS, INLINE_PTX, LARGE_GROUPS, LARGE_LOCAL_MEMORY, GLOBAL_BARRIER, WGMMA
"""The quirks that have run on the hardware that they concern. Without a device, the others take the plain path."""


def compile_for(
    model: ModelSource,
    description: Mapping[str, Any],
    *,
    signature: str | None = None,
    quirks: bool = True,
    tuning_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> CompiledModel:
    """`description` is one device of `clinfer devices --json`, and the options are those of `Choices`.

    The quirks that are presumed are checked where the file is opened. The schedules
    are those that the tuning file has for the device.
    """
    device, choices = described_device(description), Choices(**options)
    refuse(choices.options.backends.device is None, "the reference back end runs on no device, so it compiles nothing")
    refuse(choices.options.backends.needs_cpu and device.kind != "cpu", f"'CpuAcc' needs a CPU device, not {device}")
    opened = open_model(model, signature, recurrent=choices.state is not None)
    refuse(opened.compiled, NO_MODEL)
    signatures = choices.apply(opened)

    def on(quirk: Quirk) -> bool:
        return quirks and quirk in _PRESUMED and quirk.concerns(device) and quirk.suits_version(device)

    target = described_target(device, choices.family, on=on, chains=choices.chains)
    if not quirks:
        target = replace(target, **{name: value for each in TRIALS for name, value in each.plain.items()})
    tuner = Tuner(cast(Context, SimpleNamespace(device=device)), tuning_file)  # One that only looks up needs no more.
    engine = Engine(choices.options, None, replace(target, max_allocation=device.max_allocation), tuner)
    ranges = dict(choices.options.ranges)
    entries = [(each, engine.open(pinned(each, ranges))) for each in signatures.runnable()]
    return compile_all(engine, entries, choices.state, str(device))
