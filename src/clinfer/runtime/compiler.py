"""Turns graphs into plans for one device, and holds what the plans share."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np

from clinfer.errors import DeviceError
from clinfer.graph import Graph
from clinfer.kernels import Target
from clinfer.kernels.chains import Resident, Stealing
from clinfer.opencl import Buffer, Context, Program
from clinfer.passes.one_by_one import one_by_one
from clinfer.progress import Progress
from clinfer.runtime.binding import build_options
from clinfer.runtime.blueprint import Blueprint, draw_up
from clinfer.runtime.crew import Crew
from clinfer.runtime.options import Options
from clinfer.runtime.refusals import lacks_resources, smaller_target
from clinfer.runtime.scheduling import Scheduled, Scheduler
from clinfer.runtime.targets import chain_for
from clinfer.runtime.tasks import tasks_for
from clinfer.runtime.transfers import Transfers
from clinfer.runtime.weights import Weights
from clinfer.tuning import Tuner, TuningResult

log = logging.getLogger("clinfer")


class Compiler:
    def __init__(self, context: Context, target: Target, options: Options, tuner: Tuner, progress: Progress) -> None:
        target = dataclasses.replace(target, max_allocation=context.device.max_allocation)
        self.context, self.target, self.options, self.tuner = context, target, options, tuner
        self.weights = Weights(context)
        self.transfers = Transfers(context)
        self.fault = context.upload(np.zeros(1, np.int32))
        self.fault_may_be_set = False
        self.counter = context.upload(np.zeros(1, np.uint32))
        wanted = options.chain_kernels and options.backends.device == "fused"
        chain = chain_for(context.device, target) if wanted else None
        self.chain = chain if isinstance(chain, Resident) else None
        self.crew = Crew(context, chain) if isinstance(chain, Stealing) else None
        self.tuning_results: list[TuningResult] = []
        self._progress = progress
        self._scheduler = Scheduler(target, self._stored_schedule)
        self._scratch: dict[int, Buffer] = {}

    def _stored_schedule(self, key: str, usable: Callable[[str], object]) -> str | None:
        choice = self.tuner.lookup(key, lambda choice: bool(usable(choice.schedule)))
        return choice.schedule if choice else None

    def draw_up(self, graph: Graph) -> Blueprint:
        graph, items = one_by_one(graph) if self.crew and self.options.reuse_tensors else (graph, 1)
        return dataclasses.replace(draw_up(graph, self.options, self.target, self.weights.verdict), items=items)

    def schedule(self, blueprint: Blueprint) -> list[Scheduled]:
        work = list(blueprint.work.values())
        if self.tuner.mode == "update":
            self.tuning_results += self.tuner.tune(tasks_for(work, self.context, self.target, self.chain, self.crew))
        return self._scheduler.schedule(work)

    def build(self, sources: list[str]) -> list[Program]:
        return self.context.programs(sources, build_options(self.context.device), progress=self._progress)

    def fall_back(self, error: DeviceError) -> None:
        """From now on, plans keep below the limit that the error showed. Any other error is raised again."""
        smaller = smaller_target(self.target, error)
        if self.chain and lacks_resources(error):
            self.chain = None
        elif smaller != self.target:
            self.target, self._scheduler = smaller, Scheduler(smaller, self._stored_schedule)
        else:
            raise error
        log.info("planning again with smaller kernels: %s", error)

    def arena(self, sizes: Sequence[int]) -> list[Buffer]:
        """Plans take turns, so one arena serves them all. A buffer that is outgrown is released, and plans then bind
        again."""
        if not self.options.share_scratch:
            return [self.context.buffer(nbytes) for nbytes in sizes]
        for number, nbytes in enumerate(sizes):
            held = self._scratch.get(number)
            if held is not None and held.nbytes < nbytes:
                held.release()
            if held is None or held.released:
                self._scratch[number] = self.context.buffer(nbytes)
        return [self._scratch[number] for number in range(len(sizes))]

    def release(self) -> None:
        if self.crew:
            self.crew.release()
        self.weights.release()
        self.transfers.release()
        for buffer in (self.fault, self.counter, *self._scratch.values()):
            buffer.release()
