"""How a computation is carried out: plain data that the tuner can vary and store."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, Self, TypeVar

from clinfer.kernels.computation import Computation
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

_T = TypeVar("_T")
DOUBT = 1.05
"""A CPU's schedule whose estimate is within this factor of the best may well be the faster."""


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    """One way to carry out a computation.

    A subclass is a template, and its fields, all whole numbers, are the choices that the template leaves open.
    """

    name: ClassVar[str]
    switches: ClassVar[tuple[str, ...]] = ()
    """The fields that are 0 or 1. All others are positive."""
    replaces: ClassVar["type[Schedule] | None"] = None
    """The template that the same computations get without a capability. They share its tuning keys and results."""

    @property
    @abc.abstractmethod
    def items(self) -> int:
        """In a work-group."""

    @property
    def is_light(self) -> bool:
        """Whether a work-item makes do with the 128 registers that it would have in a chain."""
        return True

    @property
    def needs_occupancy(self) -> bool:
        """Whether a long kernel is faster with more work-items on each compute unit than a chain has."""
        return True

    @classmethod
    @abc.abstractmethod
    def default(cls, computation: Computation, target: Target) -> Self: ...

    @abc.abstractmethod
    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        """The values worth trying for each field, rising. The fields that matter most come first."""

    @abc.abstractmethod
    def fits(self, computation: Computation, target: Target) -> bool:
        """Whether `write` gives a right kernel within the target's limits. Stored schedules are asked too."""

    @abc.abstractmethod
    def write(self, kernel: KernelWriter) -> KernelCode: ...

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        """What to measure if this is the best so far: one field changed, by the smallest steps first."""
        moves = []
        for field, values in self.options(computation, target).items():
            now = getattr(self, field)
            for side in ([each for each in values if each > now], [each for each in reversed(values) if each < now]):
                moves += [(distance, field, value) for distance, value in enumerate(side)]
        for _, field, value in sorted(moves, key=lambda move: move[0]):
            yield dataclasses.replace(self, **{field: value})

    def contenders(self, computation: Computation, target: Target) -> Iterator[Self]:
        """The alternatives to a default that no estimate can tell from it, the likeliest first."""
        return self.alternatives(computation, target)

    def __str__(self) -> str:
        """A field that was added after a release has a default, and is left out while it has that."""
        pairs = ((each, getattr(self, each.name)) for each in dataclasses.fields(self))
        return " ".join([self.name, *(f"{each.name}={value}" for each, value in pairs if value != each.default)])

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None if the text is not one of this template's."""
        name, *pairs = text.split() or [""]
        try:
            fields = {field: int(value) for field, value in (pair.split("=") for pair in pairs)}
            sound = all(value in (0, 1) if field in cls.switches else value > 0 for field, value in fields.items())
            return cls(**fields) if name == cls.name and sound else None
        except (TypeError, ValueError):
            return None


def within_doubt(estimates: Mapping[_T, float]) -> list[_T]:
    return [each for each, cycles in estimates.items() if cycles <= DOUBT * min(estimates.values())]


def alternating(*kinds: Iterable[_T]) -> Iterator[_T]:
    return (each for turn in itertools.zip_longest(*kinds) for each in turn if each is not None)


def powers_of_two(lowest: int, highest: int) -> list[int]:
    return [1 << bit for bit in range(lowest.bit_length() - 1, highest.bit_length())]


def power_of_two_within(number: int, lowest: int, highest: int) -> int:
    """The number rounded up to a power of two, then held between the limits. The upper one wins."""
    return min(max(1 << (max(number, 1) - 1).bit_length(), lowest), 1 << (highest.bit_length() - 1))
