"""The start of an arena, where small inputs and the table of sizes lie side by side, so that one upload brings all.

On a discrete GPU each upload takes 10 to 20 µs, however small it is.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from clinfer.executable.memory_plan import MemoryPlan
from clinfer.executable.storage import ALIGNMENT

LARGEST_INPUT, MOST_BYTES = 32 << 10, 128 << 10


class Inbox(NamedTuple):
    """The buffers of the inputs that lie in it, in order. If it `has_table`, that comes first."""

    inputs: tuple[int, ...] = ()
    has_table: bool = False


def with_inbox(plan: MemoryPlan[int], inputs: Mapping[int, int], table_bytes: int) -> tuple[MemoryPlan[int], Inbox]:
    """`inputs` has the bytes of each buffer. The plan stays as it is, unless an upload is saved."""
    starts, end = {}, table_bytes + -table_bytes % ALIGNMENT
    for number, nbytes in sorted(inputs.items(), key=lambda item: item[1]):
        if nbytes <= LARGEST_INPUT and end + nbytes <= MOST_BYTES:
            starts[number], end = end, end + nbytes + -nbytes % ALIGNMENT
    if len(starts) + bool(table_bytes) < 2 or len(plan.buffers) > 1 or plan.nbytes + end >= plan.span:
        return plan, Inbox()
    offsets = {number: offset + end for number, offset in plan.offsets.items()} | starts
    return dataclasses.replace(plan, offsets=offsets, buffers=(plan.nbytes + end,)), Inbox((*starts,), table_bytes > 0)
