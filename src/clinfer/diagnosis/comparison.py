"""Runs a model in two configurations, and finds the first layer at which they part."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from clinfer.compiler.backends import parse_backends
from clinfer.diagnosis.differences import Difference, difference, flattened
from clinfer.diagnosis.keep_fp32 import layers_to_keep
from clinfer.diagnosis.trace import RunTrace, Stored
from clinfer.errors import InputError
from clinfer.formats import ModelSource
from clinfer.graph import Array, Layer
from clinfer.opencl import icd
from clinfer.session import Session

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
SUDDEN = 4
"""An error that grows so many times in one layer is that layer's doing, and not the sum of earlier ones."""


@dataclass(frozen=True)
class Setup:
    """The configuration of one side of a comparison: `Session`'s keyword arguments."""

    options: Mapping[str, Any]

    @property
    def precision(self) -> str:
        return str(self.options.get("precision", "fp32"))


@dataclass
class Divergence:
    """The place and cause of the first difference.

    `side` is "run" or "baseline": the one that left the NumPy reference.

    `cause` is "kernel", "fused" (a kernel whose layers are right when run apart), "rewrite" (a pass), "reuse" (right
    if no tensors share memory), "output" (no kernel is beyond the tolerance, and an output still differs) or "saved"
    (the run agrees with NumPy).
    """

    side: str
    cause: str
    layers: tuple[Layer, ...]
    first: Stored | None = None


@dataclass
class Comparison:
    """The result of comparing a run with a baseline."""

    tolerance: float
    outputs: dict[str, Difference]
    devices: dict[str, str | None]
    """By side. None is the host, and saved outputs have no entry."""
    stored: list[Stored] = field(default_factory=list)
    """Of the side that diverged, or else of the run."""
    divergence: Divergence | None = None
    keep_fp32: list[str] | None = None
    error_when_kept: float | None = None

    @property
    def agrees(self) -> bool:
        return all(each.error <= self.tolerance for each in self.outputs.values())


class _Side:
    """The run or the baseline, with its outputs. Further runs share the first's context, and so its programs."""

    def __init__(self, name: str, model: ModelSource, setup: Setup, feeds: Mapping[str, Any], stack: ExitStack) -> None:
        self.name, self.setup, self._model, self._feeds = name, setup, model, feeds
        self.session = stack.enter_context(Session(model, **setup.options))
        self.outputs = dict(flattened(self.session.run(feeds)))

    def _open(self, **changes: Any) -> Session:
        device = {"device": self.session.context, "threads": None} if self.session.context else {}
        return Session(self._model, **{**self.setup.options, **device, **changes})

    def run(self, **changes: Any) -> dict[str, Array]:
        with self._open(**changes) as session:
            return dict(flattened(session.run(self._feeds)))

    def on_host(self) -> dict[str, Array]:
        same: dict[str, Any] = {name: self.setup.options.get(name) for name in ("signature", "state")}
        with Session(self._model, backends=["reference"], **same) as session:
            return dict(flattened(session.run(self._feeds)))

    def watch(self, stack: ExitStack, **changes: Any) -> RunTrace:
        return RunTrace(
            stack.enter_context(self._open(reuse_tensors=False, share_scratch=True, **changes)), self._feeds
        )

    def stored(self, **changes: Any) -> list[Stored]:
        with ExitStack() as stack:
            return self.watch(stack, **changes).stored


def compare(
    model: ModelSource,
    feeds: Mapping[str, Any],
    setup: Setup,
    baseline: Setup | Mapping[str, Array],
    tolerance: float | None = None,
    every_layer: bool = False,
) -> Comparison:
    """The outputs decide. Layers are measured only if those differ, or if `every_layer` asks for it."""
    setups = [each for each in (setup, baseline) if isinstance(each, Setup)]
    tolerance = max(TOLERANCES[each.precision] for each in setups) if tolerance is None else tolerance
    for device in (str(each.options.get("device")) for each in setups):
        if icd.names_library(device):  # The loader looks for drivers only once, as the first side opens.
            icd.add_to_loader(device)
    with ExitStack() as stack:
        sides = [
            _Side(name, model, each, feeds, stack) for name, each in zip(("run", "baseline"), setups, strict=False)
        ]
        run = sides[0]
        wanted = sides[1].outputs if isinstance(baseline, Setup) else _matched(baseline, run.outputs)
        devices = {side.name: str(side.session.device) if side.session.device else None for side in sides}
        result = Comparison(tolerance, _differences(run.outputs, wanted), devices)
        if result.agrees:
            result.stored = run.stored() if every_layer else []
            return result
        result.divergence, result.stored = _locate(sides, wanted, result, stack)
        if setup.precision == "fp16" and result.divergence.side == "run" and result.divergence.cause != "reuse":
            _choose_kept(run, wanted, result)
        return result


def _matched(saved: Mapping[str, Array], outputs: Mapping[str, Array]) -> Mapping[str, Array]:
    """A lone array has the empty name."""
    if list(saved) == [""] and len(outputs) == 1:
        return dict(zip(outputs, saved.values(), strict=True))
    if not saved or saved.keys() - outputs.keys():
        held = "one unnamed array" if "" in saved else ", ".join(map(repr, saved)) or "nothing"
        raise InputError(f"the saved outputs hold {held}, and the model gives {', '.join(map(repr, outputs))}")
    return saved


def _differences(got: Mapping[str, Array], wanted: Mapping[str, Array]) -> dict[str, Difference]:
    missing = Difference(float("inf"), note="missing")
    return {name: difference(got[name], array) if name in got else missing for name, array in wanted.items()}


def _largest_error(got: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
    return max((each.error for each in _differences(got, wanted).values()), default=0.0)


def _suspects(sides: list[_Side], wanted: Mapping[str, Array], tolerance: float) -> list[_Side]:
    """Those whose outputs left NumPy's. Inside a sound one, a tensor may be beyond the tolerance and do no harm."""
    exact = next((side.outputs for side in sides if side.session.context is None), None) or sides[0].on_host()
    exact = {name: array for name, array in exact.items() if name in wanted}
    errors = {side: _largest_error(side.outputs, exact) for side in sides}
    beyond = [side for side in sides if errors[side] > tolerance]
    return beyond if beyond or len(sides) == 1 else [max(sides, key=errors.__getitem__)]


def _locate(
    sides: list[_Side], wanted: Mapping[str, Array], result: Comparison, stack: ExitStack
) -> tuple[Divergence, list[Stored]]:
    tolerance = result.tolerance
    suspects, watch = _suspects(sides, wanted, tolerance), None
    for side in suspects:
        watch = side.watch(stack)
        if _largest_error(watch.outputs, side.outputs) > tolerance:
            return Divergence(side.name, "reuse", ()), watch.stored
        if first := _first_beyond(watch.stored, tolerance):
            return _narrowed(side, first, tolerance), watch.stored
        if layers := watch.miswritten(tolerance):
            return Divergence(side.name, "rewrite", layers), watch.stored
    watch = watch or sides[0].watch(stack)
    earliest = watch.first_maker([name for name, each in result.outputs.items() if each.error > tolerance])
    if not suspects:
        return Divergence("baseline", "saved", earliest), []
    return Divergence(suspects[-1].name, "output", earliest), watch.stored


def _first_beyond(stored: list[Stored], tolerance: float) -> Stored | None:
    return next((each for each in stored if each.difference.error > tolerance), None)


def _narrowed(side: _Side, first: Stored, tolerance: float) -> Divergence:
    """Which of a fused kernel's layers it is, if the fault is still there when they run apart."""
    backends = parse_backends(side.setup.options.get("backends", ("fused", "reference")))
    if len(first.layers) < 2 or backends.device != "fused":
        return Divergence(side.name, "kernel", first.layers, first)
    names = {layer.name for layer in first.layers}
    apart = side.stored(backends=["layered", "reference"])
    apart = [each for each in apart if any(layer.name in names for layer in each.layers)]
    if (narrower := _first_beyond(apart, tolerance)) and narrower.growth > SUDDEN:
        return Divergence(side.name, "kernel", tuple(each for each in narrower.layers if each.name in names), first)
    # Rounding errors that add up to about the tolerance fall on either side of it by chance.
    vanished = not _first_beyond(apart, first.difference.error / 10)
    return Divergence(side.name, "fused" if vanished else "kernel", first.layers, first)


def _choose_kept(run: _Side, wanted: Mapping[str, Array], result: Comparison) -> None:
    given = list(run.setup.options.get("keep_fp32", ()))

    def error(names: list[str], chained: bool) -> float:
        return _largest_error(run.run(keep_fp32=[*given, *names], chain_kernels=chained), wanted)

    def search(chained: bool) -> list[str] | None:
        return layers_to_keep(
            result.stored,
            lambda names: run.stored(keep_fp32=[*given, *names], chain_kernels=chained),
            lambda names: error(names, chained) <= result.tolerance,
        )

    # A chain is compiled anew for each trial, while single kernels mostly stay the same. So those are tried first.
    for chained in (False, True):
        if not (names := search(chained)):
            return
        if (confirmed := error(names, chained=True)) <= result.tolerance:
            result.keep_fp32, result.error_when_kept = list(dict.fromkeys([*given, *names])), confirmed
            return
