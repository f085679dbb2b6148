"""Runs a CPU's chains on the calling thread, with the driver's threads as helpers.

Handing work to a sleeping thread and being woken by it costs about 0.1 ms, which is more than a small model takes. So
the caller starts at once, the helpers join in when they can, and they linger a moment in case another run follows.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from clinfer.graph import Array
from clinfer.kernels import KernelCode
from clinfer.kernels.chains import Stealing, Step
from clinfer.kernels.chains.stealing import ECHO, ENTRY, FAULT
from clinfer.opencl import Buffer, Context, Image, Launch, Program
from clinfer.opencl.quirks.in_process import address_of, bytes_of, function_at
from clinfer.opencl.quirks.quirk import CheckFailed

_NOBODY = 2**64 - 1
_MOST_CALLS_QUEUED = 64
_BUNDLES_KEPT = 32


class Bundle(NamedTuple):
    """Kernels, and the source of the one program that holds them."""

    codes: Sequence[KernelCode]
    source: str


class Crew:
    """The threads of one session. Its jobs take turns."""

    _last_summoning: ClassVar[Callable[[], "Crew | None"]] = lambda: None
    """The cores are the process's, so this is too."""

    def __init__(self, context: Context, chain: Stealing) -> None:
        self.context, self.chain = context, chain
        self.wanted = context.upload(np.zeros(1, np.uint64))
        self._wanted = bytes_of(context.queue, self.wanted).data.cast("Q")
        self._queue = context.new_queue()
        self._pool = np.empty(chain.target.local_memory + 4096, np.uint8)
        self.pool = address_of(self._pool) + -address_of(self._pool) % 128
        """The caller's local memory."""
        self._numbers, self._queued = itertools.count(1), 0
        self._bundles: dict[frozenset[str], Bundle] = {}
        self._held: weakref.WeakKeyDictionary[Buffer, Array] = weakref.WeakKeyDictionary()

    def bundle(self, codes: Sequence[KernelCode]) -> Bundle:
        """An earlier one will do if it has all these kernels, as it mostly has for a new shape."""
        wanted = frozenset(code.source for code in codes)
        key = next((known for known in self._bundles if wanted <= known), wanted)
        self._bundles[key] = self._bundles.pop(key) if key in self._bundles else Bundle(codes, self.chain.source(codes))
        if len(self._bundles) > _BUNDLES_KEPT:
            del self._bundles[next(iter(self._bundles))]
        return self._bundles[key]

    def address(self, weights: Buffer | Image) -> int:
        assert isinstance(weights, Buffer)
        if weights not in self._held:
            self._held[weights] = bytes_of(self.context.queue, weights)
        return address_of(self._held[weights])

    def new_call(self) -> int:
        return next(self._numbers)

    def summon(self, call: int, helpers: Launch) -> None:
        """Those of any other job leave once it has run, or they would keep the driver's threads and the cores."""
        if self._wanted[0] == call:
            return
        previous, Crew._last_summoning = Crew._last_summoning(), weakref.ref(self)
        if previous is not None:
            previous._wanted[0] = _NOBODY
        self._queued += 1
        if self._queued > _MOST_CALLS_QUEUED:
            self._dismiss()
        try:
            self._wanted[0] = call
            self._queue.run([helpers])
            self._queue.flush()
        except BaseException:
            self._wanted[0] = _NOBODY
            raise

    def _dismiss(self) -> None:
        self._wanted[0], self._queued = _NOBODY, 0
        if not self._queue.released:
            self._queue._drain()

    def release(self) -> None:
        self._dismiss()
        self._queue.release()
        self.wanted.release()
        self._held.clear()


class Job:
    """Steps by the kernels of a bundle's program. Their operands are the caller's to keep alive."""

    def __init__(self, crew: Crew, program: Program, bundle: Bundle, steps: Sequence[Step]) -> None:
        self._crew, self._call, self._links = crew, crew.new_call(), len(steps)
        context, threads = crew.context, crew.chain.threads
        self._buffer = context.upload(crew.chain.table(bundle.codes, steps))
        cells = bytes_of(context.queue, self._buffer)
        self.table, self._address = cells.data.cast("Q"), address_of(cells)
        kernel = program.kernel(Stealing.NAME)
        context.queue.dispatch(kernel.bind(self._buffer, crew.wanted, np.uint64(0)), (1,), (1,))
        context.queue.wait()
        self._lead = function_at(self.table[ENTRY], 3)
        self._lead(self._address, crew.pool, 0)
        if self.table[ECHO] != self._address + crew.pool:
            raise CheckFailed("the driver's compiled code does not take the host's arguments")
        kernel.bind(self._buffer, crew.wanted, np.uint64(self._call))
        shared = threads > 1 and any(step.code.groups[0] > 1 for step in steps)
        self._helpers = Launch(kernel, (threads - 1,), (1,)) if shared else None

    def run(self) -> int:
        """The number of a kernel that met an index out of range, or 0."""
        self._begin()
        self._lead(self._address, self._crew.pool, self._links)
        return self.table[FAULT]

    def timed(self) -> tuple[int, list[int]]:
        """As `run`, with the host's clock before each link and after the last, in nanoseconds."""
        self._begin()
        lead, address, pool, clock = self._lead, self._address, self._crew.pool, time.perf_counter_ns
        times = [clock()]
        for _ in range(self._links):
            lead(address, pool, 1)
            times.append(clock())
        return self.table[FAULT], times

    def _begin(self) -> None:
        self.table[FAULT] = 0
        if self._helpers:
            self._crew.summon(self._call, self._helpers)
