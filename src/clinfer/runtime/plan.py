"""A graph, made ready to run for one set of shapes."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.graph import Graph, evaluate
from clinfer.opencl.in_process import NotCallable
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.in_place import InPlace
from clinfer.runtime.prepared import Allocate, Prepared
from clinfer.runtime.queued import Queued
from clinfer.runtime.recording import Recorder

log = logging.getLogger("clinfer")


class HostPlan:
    """The whole graph, as the importer made it, in NumPy."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, values: Mapping[str, Any], recorder: Recorder, allocate: Allocate | None = None) -> dict[str, Any]:
        with recorder.on_host(layer for node in self.graph.nodes for layer in node.layers):
            return {name: np.array(array, order="C") for name, array in evaluate(self.graph, values).items()}


class DevicePlan:
    def __init__(self, blueprint: Blueprint, compiler: Compiler) -> None:
        prepared = Prepared(blueprint, compiler)
        self.blueprint, self.scheduled = blueprint, prepared.scheduled
        self._runner = _runner(prepared, compiler)
        log.debug("planned %d kernels as %d launches", len(self.scheduled), self.launch_count)

    @property
    def launch_count(self) -> int:
        return self._runner.launch_count

    def run(self, values: Mapping[str, Any], recorder: Recorder, allocate: Allocate | None = None) -> dict[str, Any]:
        """With `allocate`, outputs that the device computed stay there."""
        return self._runner.run(values, recorder, allocate)


def _runner(prepared: Prepared, compiler: Compiler) -> InPlace | Queued:
    crew = compiler.crew
    if crew and all(crew.chain.takes(each.code) for each in prepared.scheduled.values()):
        try:
            return InPlace(prepared, compiler, crew)
        except NotCallable as error:
            log.info("%s: launching kernels singly", error)
            compiler.crew = None
            crew.release()
    return Queued(prepared, compiler)
