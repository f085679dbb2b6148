"""A graph, made ready to run for one set of shapes."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.graph import Array, Graph, evaluate
from clinfer.opencl import BuildError, DeviceArray
from clinfer.opencl.quirks.quirk import CheckFailed
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.in_place import InPlace
from clinfer.runtime.prepared import Prepared
from clinfer.runtime.queued import Queued
from clinfer.runtime.recording import Recorder
from clinfer.runtime.slots import Allocate
from clinfer.runtime.transfers import downloaded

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
        self._context, self._runner = compiler.context, _runner(prepared, compiler)
        log.debug("planned %d kernels as %d launches", len(self.scheduled), self.launch_count)

    @property
    def launch_count(self) -> int:
        return self._runner.launch_count * self.blueprint.items

    def run(self, values: Mapping[str, Any], recorder: Recorder, allocate: Allocate | None = None) -> dict[str, Any]:
        """With `allocate`, outputs that the device computed stay there."""
        if self.blueprint.items == 1:
            return self._runner.run(values, recorder, allocate)
        inputs = {name: downloaded(self._context.queue, values[name]) for name in self.blueprint.graph.inputs}
        outputs = self._run_items(inputs, recorder)
        if allocate:
            for name, array in outputs.items():
                outputs[name] = DeviceArray(allocate(array.nbytes), array.shape, array.dtype)
                self._context.queue.write(outputs[name].buffer, array)
        return outputs

    def _run_items(self, inputs: Mapping[str, Array], recorder: Recorder) -> dict[str, Any]:
        items, results = self.blueprint.items, self.blueprint.graph.outputs
        outputs = {name: np.empty((items, *each.shape[1:]), each.dtype) for name, each in results.items()}
        for item in range(items):
            given = {name: array[item : item + 1] for name, array in inputs.items()}
            for name, array in self._runner.run(given, recorder, None).items():
                outputs[name][item] = array[0]
        return outputs


def _runner(prepared: Prepared, compiler: Compiler) -> InPlace | Queued:
    """With chains, unless they fail where single launches do not. The compiler then makes no more of them."""
    crew, chain = compiler.crew, compiler.chain
    try:
        if crew and all(crew.chain.takes(each.code) for each in prepared.scheduled.values()):
            return InPlace(prepared, compiler, crew)
        crew = None
        return Queued(prepared, compiler)
    except (BuildError, CheckFailed) as error:
        if not (crew or chain):
            raise
        failure = error
    compiler.chain = None
    try:
        runner = Queued(prepared, compiler)
    except BaseException:
        compiler.chain = chain
        raise
    compiler.crew = None  # Earlier plans keep theirs.
    log.warning("launching kernels singly, as their chain failed: %s", failure)
    return runner
