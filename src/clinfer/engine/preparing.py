"""Compiles ahead all the executables that a model needs over the ranges of its free dimensions."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from clinfer.compiler.size_classes import is_batch
from clinfer.compiler.support import TOO_LARGE
from clinfer.compiler.tracing import EntryPoint
from clinfer.engine.dims import Ranges
from clinfer.engine.engine import Engine
from clinfer.errors import InputError, ModelError, ModelFileError, OptionError, UnsupportedError
from clinfer.executable import Signature
from clinfer.formats.model import Model, TensorInfo, Values
from clinfer.graph import Array
from clinfer.runtime.executor import Executor
from clinfer.runtime.recording import Recorder
from clinfer.runtime.runner import EXECUTABLES_KEPT

UNBOUNDED_BATCH, UNBOUNDED_EXTENT, UNBOUNDED_VOLUME = 128, 1024, 1 << 20
"""How far a dimension without a range is taken to go, and all of those together."""
MOST_SHAPES = 1 << 21
"""That are tried against the guards. Beyond that, each range is thinned out."""
MOST_FAILURES = 256


class _TooLarge(Exception):
    """Shapes whose tensors no kernel can index are not worth preparing for."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature


def prepare(engine: Engine, model: Model, entry: EntryPoint, ranges: Ranges) -> None:
    """Takes the smallest shape that no executable covers yet and runs it, until none is left."""
    if unknown := [info.name for info in model.inputs if info.shape is None]:
        raise OptionError(f"prepare needs the rank of every input, and the model gives none for {unknown[0]!r}")
    points = _points(model, ranges)
    made, failures = 0, list[Exception]()

    def make(at: EntryPoint, values: Values) -> Executor:
        compilation = engine.compile(at, values)
        if any(TOO_LARGE in reason for _, reason in compilation.refused):
            raise _TooLarge(compilation.executable.signature)
        return engine.make(at, values, compilation)

    while count := len(next(iter(points.values()), [0] * (not made and not failures))):
        point = {name: int(values[0]) for name, values in points.items()}
        feeds = {info.name: _blank(info, point) for info in model.inputs}
        try:
            signature = engine.runner.select(make, entry, feeds)[0].executable.signature
        except _TooLarge as error:
            signature = error.signature
            failures.append(OptionError(f"the tensors are {TOO_LARGE} at {point}"))
        except (ModelError, InputError) as error:
            if isinstance(error, UnsupportedError | ModelFileError) or engine.compiler.last_failure is None:
                raise
            signature = engine.compiler.last_failure
            failures.append(error)
        else:
            made += 1
            # A run compiles the later stages, and a driver may finish compiling only at a kernel's first launch.
            with suppress(ModelError, InputError):
                engine.run(entry, feeds, Recorder())
        shapes: Any = {info.name: [points.get(extent, extent) for extent in info.shape or ()] for info in model.inputs}  # type: ignore[arg-type]
        left = ~signature.covers(shapes, count)
        left[0] = False
        points = {name: values[left] for name, values in points.items()}
        if left.any() and (made >= EXECUTABLES_KEPT or len(failures) >= MOST_FAILURES):
            pins = "; ".join(f"{', '.join(map(str, layers))} pins {name!r}" for name, layers in signature.pins.items())
            raise OptionError(
                f"these ranges need more than {EXECUTABLES_KEPT} executables{f', as {pins}' if pins else ''}: "
                "narrow them with dims"
            )
    if not made:
        raise failures[0]


def _blank(info: TensorInfo, point: dict[str, int]) -> Array:
    """Ones suit more inputs than zeros do: masks, lengths and scales, and indices too."""
    shape = [point[extent] if isinstance(extent, str) else extent for extent in info.shape or ()]
    return np.full(shape, "" if info.dtype.hasobject else 1, info.dtype)


def _points(model: Model, ranges: Ranges) -> dict[str, Array]:
    """Each free dimension's value in every shape to cover, the smallest shapes first."""
    wanted = {
        extent: ranges.get(
            extent, (1, UNBOUNDED_BATCH if is_batch(extent, axis, len(info.shape)) else UNBOUNDED_EXTENT)
        )
        for info in model.inputs
        if info.shape
        for axis, extent in enumerate(info.shape)
        if isinstance(extent, str)
    }
    counts = {name: high - low + 1 for name, (low, high) in wanted.items()}
    while math.prod(counts.values()) > MOST_SHAPES:
        longest = max(counts, key=counts.__getitem__)
        counts[longest] = counts[longest] * 3 // 4
    axes = [_thinned(*wanted[name], count) for name, count in counts.items()]
    grid = dict(zip(wanted, (each.ravel() for each in np.meshgrid(*axes, indexing="ij")), strict=True))
    if not grid:
        return {}
    volume = math.prod(np.maximum(each, 1).astype(float) for each in grid.values())
    order = np.argsort(volume, kind="stable")
    unbounded = math.prod(each[order].astype(float) for name, each in grid.items() if name not in ranges)
    order = order[np.broadcast_to(unbounded, order.shape) <= UNBOUNDED_VOLUME]
    return {name: each[order] for name, each in grid.items()}


def _thinned(low: int, high: int, count: int) -> Array:
    """Both ends, the smallest values, and round ones, which are those that networks with strides take."""
    if count > high - low:
        return np.arange(low, high + 1)
    step = 1 << ((high - low) // max(count // 2, 1)).bit_length()
    return np.unique([high, *range(low, low + max(count // 2, 1)), *range(low + -low % step, high, step)])
