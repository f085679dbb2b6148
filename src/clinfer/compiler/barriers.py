"""Decides which links of a persistent kernel must wait for those before them."""

import itertools
from collections.abc import Sequence

from clinfer.executable import Dispatch, Scratch, Storage
from clinfer.kernels import KernelCode


def barriers(links: Sequence[Dispatch], codes: Sequence[KernelCode]) -> list[bool]:
    """For each link, whether it shares a buffer with one since the last barrier, which either of them writes.

    A link that writes its own part of a concatenation need not wait for those that write or read the other parts.
    """
    used: set[int] = set()
    written: set[int] = set()
    waiting = []
    for link, code in zip(links, codes, strict=True):
        roles = [(each.buffer, role) for each, role in zip(link.operands, code.operands, strict=True)]
        uses, writes = {buffer for buffer, _ in roles}, {buffer for buffer, role in roles if role.written}
        waiting.append(any(buffer in (used if role.written else written) for buffer, role in roles if not role.partial))
        used, written = (uses, writes) if waiting[-1] else (used | uses, written | writes)
    return waiting


def keep_apart(links: Sequence[Dispatch], waiting: Sequence[bool], buffers: list[Storage]) -> None:
    """Links between two barriers run at once, so their tensors are made to live until the last of them is born."""
    starts = [0, *(at for at, waits in enumerate(waiting) if waits), len(links)]
    for start, end in itertools.pairwise(starts):
        numbers = {each.buffer for link in links[start:end] for each in link.operands}
        together = {number: each for number in numbers if isinstance(each := buffers[number], Scratch)}
        youngest = max((each.first for each in together.values()), default=0)
        for number, each in together.items():
            buffers[number] = each._replace(last=max(each.last, youngest))
