"""Runs a model stage by stage, keeping a bounded number of plans."""

import functools
import logging
from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from clinfer.errors import DeviceError, UnsupportedError
from clinfer.formats.model import Model, Part, Stage, Values, unsupported_message
from clinfer.graph import Layer
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.plan import DevicePlan, HostPlan
from clinfer.runtime.recording import Recorder
from clinfer.runtime.refusals import LaunchRefused
from clinfer.runtime.slots import Allocate
from clinfer.runtime.transfers import downloaded

PLANS_KEPT = 32
"""For each stage of a model."""
PARTS_KEPT = 512
"""What follows a stage can differ with its shapes, so parts have no natural bound."""

log = logging.getLogger("clinfer")

Planned = tuple[Stage, DevicePlan | HostPlan]


class _Plans:
    """The plans of one part, by the shapes that it was given and the values that tracing it read."""

    def __init__(self) -> None:
        self.read: tuple[str, ...] = ()
        self.kept: OrderedDict[object, Planned] = OrderedDict()

    def key(self, part: Part, values: Values) -> object:
        key: list[object] = []
        for name in part.needs:
            given: Any = values.get(name)
            key.append((given.shape, given.dtype) if hasattr(given, "dtype") else type(given))
        for name in self.read:
            key.append(np.asarray(values.get(name)).tobytes())
        return tuple(key)


class Engine:
    """Without a compiler, everything runs on the host."""

    def __init__(self, model: Model, compiler: Compiler | None) -> None:
        self.compiler = compiler
        self._plans: OrderedDict[Part, _Plans] = OrderedDict()
        self._announced: set[str] = set()
        self._fall_back([(node.layer, node.reason) for node in model.host_nodes if not node.drives])

    def run(
        self, part: Part | None, values: Values, recorder: Recorder, allocate: Allocate | None = None
    ) -> Container[str]:
        """Adds the results to `values`, and names those that the last stage made afresh."""
        fresh: Values = {}
        while part is not None:
            stage, plan = self.planned(part, values)
            last = stage.rest is None and stage.host_step is None
            try:
                fresh = plan.run(values, recorder, allocate if last else None)
            except LaunchRefused as error:
                assert self.compiler
                self._plans[part].kept.clear()
                self.compiler.fall_back(error)
                continue
            values.update(fresh)
            if stage.host_step is not None:
                self._download(values)
                with recorder.on_host([stage.host_layer] if stage.host_layer else []):
                    stage.host_step(values, functools.partial(self._run_inner, recorder))
                fresh = {}
            part = stage.rest
        return fresh

    def _run_inner(self, recorder: Recorder, part: Part, values: Values) -> None:
        self.run(part, values, recorder)

    def planned(self, part: Part, values: Values) -> Planned:
        plans = self._plans.get(part) or self._plans.setdefault(part, _Plans())
        self._plans.move_to_end(part)
        if len(self._plans) > PARTS_KEPT:
            self._plans.popitem(last=False)
        if plans.read:
            self._download(values)
        key = plans.key(part, values)
        if planned := plans.kept.get(key):
            plans.kept.move_to_end(key)
            return planned
        self._download(values)
        stage = part.trace(values)
        planned = stage, self._plan(stage)
        if not stage.read <= set(plans.read):
            plans.read = tuple(stage.read.union(plans.read))
        plans.kept[plans.key(part, values)] = planned
        if len(plans.kept) > PLANS_KEPT:
            plans.kept.popitem(last=False)
        return planned

    def _plan(self, stage: Stage) -> DevicePlan | HostPlan:
        if self.compiler is None:
            return HostPlan(stage.graph)
        while True:
            blueprint = self.compiler.draw_up(stage.graph)
            self._check_host_layers(stage, blueprint)
            try:
                return DevicePlan(blueprint, self.compiler)
            except DeviceError as error:
                self.compiler.fall_back(error)

    def _check_host_layers(self, stage: Stage, blueprint: Blueprint) -> None:
        refused = [
            (layer, group.refusal) for group in blueprint.groups if group.refusal for layer in group.anchor.layers
        ]
        if stage.host_layer and stage.fallback:
            refused.append((stage.host_layer, stage.fallback))
        self._fall_back(list(dict.fromkeys(refused)))

    def _fall_back(self, refused: Sequence[tuple[Layer, str]]) -> None:
        if not refused or self.compiler is None:
            return
        if not self.compiler.options.backends.fallback:
            raise UnsupportedError(
                unsupported_message(refused) + "\nAdd 'reference' to the back ends to run them on the host."
            )
        news = {layer.operator: reason for layer, reason in refused if layer.operator not in self._announced}
        if news:
            self._announced.update(news)
            log.warning("running on the host: %s", "; ".join(f"{name} ({reason})" for name, reason in news.items()))

    def _download(self, values: Values) -> None:
        """Tracing and host steps know only arrays."""
        if self.compiler:
            values.update({name: downloaded(self.compiler.context.queue, value) for name, value in values.items()})

    def release(self) -> None:
        self._plans.clear()
        if self.compiler:
            self.compiler.release()
