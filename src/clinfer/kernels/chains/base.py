"""What chains share: each kernel becomes a function of its work-group's number, and is called with its operands."""

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from clinfer.kernels.schedule import Schedule
from clinfer.kernels.target import Target
from clinfer.kernels.writer import KernelCode, program_text


class Link(NamedTuple):
    """A kernel in a chain. It reports an index out of range as `number`; `starts` place its operands in the arena."""

    code: KernelCode
    number: int
    starts: Sequence[int]


class Chain(abc.ABC):
    """A chain's arguments are the arena, `COUNTER_BYTES` of zeros that it leaves fit for reuse, `fault`, and the
    weights of each link in turn."""

    NAME = "run_chain"
    COUNTER_BYTES = 4096
    MOST_WEIGHTS: ClassVar[int]
    ITEMS: ClassVar[int]

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    @abc.abstractmethod
    def groups(self) -> int: ...

    @abc.abstractmethod
    def takes(self, schedule: Schedule, code: KernelCode, flops: int, activation_bytes: int) -> bool:
        """Whether the kernel can be a link, and is short enough to gain by it."""

    @abc.abstractmethod
    def _functions(self, codes: dict[str, KernelCode]) -> list[str]:
        """Defines a function of each name."""

    @abc.abstractmethod
    def _body(self, links: Sequence[Link], calls: Sequence[str]) -> str:
        """Each call lacks only its last argument and bracket."""

    def source(self, links: Sequence[Link]) -> str:
        names = {link.code.source: f"{link.code.name}{link.number}" for link in reversed(links)}
        parameters = ["__global uchar* arena", "__global uint* counter", "__global int* fault"]
        calls = []
        for code, number, starts in links:
            arguments, remaining = [], iter(starts)
            for each in code.operands:
                if each.in_arena:
                    arguments.append(f"(__global {each.stored}*)arena + {next(remaining)}")
                else:
                    arguments.append(f"link{number}_{each.name}")
                    parameters.append(f"__global const {each.stored}* {arguments[-1]}")
            calls.append(f"{names[code.source]}({', '.join(arguments)}, fault, {number}, pool, ")
        head = f"__kernel __attribute__((reqd_work_group_size({self.ITEMS}, 1, 1)))\nvoid {self.NAME}("
        kernel = "\n".join([head, ",\n".join(parameters), ") {", self._body(links, calls), "}"])
        called = dict.fromkeys(function for link in links for function in link.code.functions)
        return program_text(
            [*called, *self._functions({names[link.code.source]: link.code for link in links}), kernel], self.target
        )


def local_words(code: KernelCode) -> int:
    return sum(array.words for array in code.local_arrays)


def parameters_of(pointers: Sequence[str]) -> str:
    return ", ".join([*pointers, "__global int* fault", "const int launch", "__local uint4* pool"])


def arrays_in_pool(code: KernelCode) -> str:
    lines, start = [], 0
    for array in code.local_arrays:
        pointer = f"__local {array.type} (*const {array.name}){array.inner}"
        lines.append(f"{pointer} = (__local {array.type} (*){array.inner})(pool + {start});")
        start += array.words
    return "\n".join(lines)
