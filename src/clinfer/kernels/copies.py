"""Finds the vectors of an operand that can go to local memory as they are, without passing through registers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from clinfer.kernels.index import Index
from clinfer.kernels.scope import Scope
from clinfer.kernels.values import BYTES, Memory, Value
from clinfer.kernels.writer import KernelWriter

_LOCATED = "located"


class Source(NamedTuple):
    """Where a vector lies, after some statements. It counts only if it is `present`."""

    statements: str
    pointer: str
    present: str


class _Locator(Scope):
    """A scope that finds where a value lies in memory, without loading it."""

    def __init__(self, writer: KernelWriter, lanes: int) -> None:
        super().__init__(writer, lanes)
        self.found: tuple[Memory, Index | None] | None = None
        self.conditions: list[str] = []

    def named(self, value: Value, prefix: str = "v") -> Value:
        return value if _LOCATED in value.text else super().named(value, prefix)

    def load(self, memory: Memory, offset: Index) -> Value:
        self.found = memory, offset.first_lane()
        return Value(_LOCATED, "float" if memory.stored == "half" else memory.stored, self.lanes)

    def either(self, conditions: Iterable[str], value: Value, otherwise: Value) -> Value:
        self.conditions += conditions
        return value


def locate(kernel: KernelWriter, lanes: int, stored: str, read: Callable[[Scope], Value]) -> Source | None:
    """The source of a vector of a view of memory. None unless it is stored so, whole and aligned."""
    if not kernel.target.async_copies or lanes == 1 or lanes * BYTES[stored] not in (4, 8, 16):
        return None
    locator = _Locator(kernel, lanes)
    read(locator)
    memory, start = locator.found or (None, None)
    if memory is None or start is None or not start.multiple_of(lanes) or memory.stored != stored:
        return None
    return Source(str(locator), memory.pointer(str(start)), " & ".join(locator.conditions) or "1")
