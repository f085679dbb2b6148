"""Runs a plan on a CPU with no queue and no transfers: kernels read the caller's arrays where they lie."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.backends.fusion import Group, stored
from clinfer.graph import Array, Tensor
from clinfer.graph.operators import compute
from clinfer.kernels.chains import Step
from clinfer.opencl import DeviceArray, Program
from clinfer.opencl.quirks.in_process import address_of, bytes_of
from clinfer.runtime.compiler import Compiler
from clinfer.runtime.crew import Bundle, Crew, Job
from clinfer.runtime.prepared import Prepared
from clinfer.runtime.recording import Recorder
from clinfer.runtime.slots import Allocate
from clinfer.runtime.transfers import downloaded


class InPlace:
    def __init__(self, prepared: Prepared, compiler: Compiler, crew: Crew) -> None:
        self._prepared, self._compiler, self._crew = prepared, compiler, crew
        self._inputs = list(prepared.blueprint.graph.inputs.items())
        self._bind()

    @property
    def launch_count(self) -> int:
        return sum(job is not None for job, _, _ in self._stretches)

    def _bind(self) -> None:
        prepared, compiler, crew = self._prepared, self._compiler, self._crew
        arena, parts = compiler.arena(prepared.blueprint.memory.buffers), prepared.stretches()
        # An arena that another plan has outgrown must be free to go.
        self._memory = [bytes_of(crew.context.queue, buffer, keep_alive=False) for buffer in arena]
        bundles = [crew.bundle([prepared.scheduled[group].code for group in groups]) for groups, _ in parts if groups]
        built = zip(compiler.build([bundle.source for bundle in bundles]), bundles, strict=True)
        self._stretches: list[tuple[Job | None, list[Group], list[Group]]] = []
        self._readers: dict[Tensor, list[tuple[memoryview, int]]] = {tensor: [] for _, tensor in self._inputs}
        """The cells of the jobs' tables that hold each input's address."""
        for groups, on_host in parts:
            self._stretches.append((self._job(groups, *next(built)) if groups else None, groups, on_host))
        self._results = [
            (name, tensor, None if place is None else self._view(tensor)) for name, tensor, place in prepared.outputs
        ]
        self._arena, self._unfinished = arena, False

    def _job(self, groups: list[Group], program: Program, bundle: Bundle) -> Job:
        prepared, crew = self._prepared, self._crew
        starts = [address_of(each) for each in self._memory]

        def address(tensor: Tensor) -> int:
            number, offset = prepared.blueprint.memory.locate(tensor)
            return starts[number] + offset

        steps, cells = [], []
        for group, first in zip(groups, crew.chain.first_operands(bundle.codes, len(groups)), strict=True):
            read = prepared.blueprint.work[group].inputs
            addresses = [
                crew.address(held) if held else address(each)
                for each, held in zip(read, prepared.weights[group], strict=True)
            ]
            addresses += [address(each) for each in group.outputs]
            steps.append(Step(prepared.scheduled[group].code, prepared.numbers[group], addresses))
            cells += [(each, at) for at, each in enumerate(read, first) if each in self._readers]
        job = Job(crew, program, bundle, steps)
        for tensor, at in cells:
            self._readers[tensor].append((job.table, at))
        return job

    def run(self, values: Mapping[str, Any], recorder: Recorder, allocate: Allocate | None) -> dict[str, Any]:
        queue = self._crew.context.queue
        queue.wait()
        if self._unfinished or any(buffer.released for buffer in self._arena):
            self._bind()
        _held = [buffer.handle for buffer in self._arena]  # Another thread might close the context.
        recorder.mark()
        on_host: dict[Tensor, Array] = {}
        for name, tensor in self._inputs:
            array = values[name]
            if type(array) is not np.ndarray or array.dtype != tensor.dtype or not array.flags.c_contiguous:
                array = np.array(downloaded(queue, array), tensor.dtype, order="C")
            on_host[tensor] = array = array if array.flags.aligned else array.copy()
            address = address_of(array)
            for table, at in self._readers[tensor]:
                table[at] = address
        recorder.mark("upload")

        for job, groups, host_groups in self._stretches:
            if job and (fault := self._timed(job, groups, recorder) if recorder.times_kernels else job.run()):
                raise self._prepared.out_of_range(fault)
            for group in host_groups:
                self._run_on_host(group.anchor, on_host, recorder)

        recorder.mark()
        outputs: dict[str, Any] = {}
        for name, tensor, view in self._results:
            if view is None:
                outputs[name] = np.array(self._fetch(tensor, on_host), order="C")
            elif allocate:
                outputs[name] = DeviceArray(allocate(view.nbytes), tensor.shape, tensor.dtype)
                queue.write(outputs[name].buffer, view)
            else:
                outputs[name] = view.copy()
        recorder.mark("download")
        return outputs

    def _timed(self, job: Job, groups: list[Group], recorder: Recorder) -> int:
        # Links run in a ring, so a job that is interrupted between two of them is of no more use.
        self._unfinished = True
        fault, times = job.timed()
        self._unfinished = False
        recorder.timed(self._prepared.blueprint, self._prepared.scheduled, groups, times)
        return fault

    def _view(self, tensor: Tensor) -> Array:
        number, offset = self._prepared.blueprint.memory.locate(stored(tensor))
        return np.ndarray(tensor.shape, tensor.dtype, self._memory[number], offset)

    def _fetch(self, tensor: Tensor, on_host: Mapping[Tensor, Array]) -> Array:
        source = stored(tensor)
        if source.constant is not None:
            return source.constant.array().reshape(tensor.shape)
        return np.reshape(on_host[source], tensor.shape) if source in on_host else self._view(tensor).copy()

    def _run_on_host(self, node: Tensor, on_host: dict[Tensor, Array], recorder: Recorder) -> None:
        operands = [self._fetch(source, on_host) for source in node.inputs]
        with recorder.on_host(node.layers):
            on_host[node] = compute(node.op, node.attrs, node.dtype, *operands)
        if node in self._prepared.blueprint.memory.offsets:
            self._view(node)[...] = on_host[node]
