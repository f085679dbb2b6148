"""What the tuner needs to know of a computation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from clinfer.errors import OptionError
from clinfer.opencl import Launch


@dataclass(frozen=True)
class Choice:
    """One configuration of a computation. `schedule` is text that only the task understands."""

    group_size: tuple[int, int, int]
    schedule: str = ""

    def __post_init__(self) -> None:
        if len(self.group_size) != 3 or min(self.group_size) < 1:
            raise OptionError(f"a work-group size is three positive numbers, not {self.group_size}")
        object.__setattr__(self, "group_size", tuple(int(size) for size in self.group_size))

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.group_size))} {self.schedule}".strip()


class Trial(Protocol):
    """A choice, built and bound to test data. Trials of one task may share buffers.

    A trial that goes through no queue has `time_ns()`, which runs it once, and no launches.
    """

    @property
    def launches(self) -> Sequence[Launch]: ...

    def reset(self) -> None:
        """Spoil the outputs, so that a kernel which leaves them alone cannot pass."""

    def result(self) -> list[NDArray[Any]]:
        """Read the outputs of the last run."""


class Task(Protocol):
    """A computation with several configurations to choose from.

    A task may also have `tolerance`: the relative L2 error by which a choice's float outputs may differ from the
    default's. A trial's own `tolerance` comes first, and without either it is 1e-4.

    It may also have `accepts(choice)`, which says whether a stored choice is still of use. If not, it is tuned again.
    """

    @property
    def key(self) -> str:
        """Describes the computation fully: tasks with one key share a result."""

    @property
    def label(self) -> str:
        """A short name for people."""

    @property
    def uses(self) -> int:
        """How many launches gain from the result."""

    @property
    def default(self) -> Choice:
        """The choice without tuning. Its output defines what is right."""

    def candidates(self, best: Choice) -> Sequence[Choice]:
        """What to try, most promising first. Asked again whenever `best` changes; nothing is tried twice."""

    def prepare(self, choice: Choice) -> Trial:
        """Build and bind a choice. Raising a `clinfer.Error` skips it."""

    def release(self) -> None:
        """Free the test data. `prepare` may follow, and makes it again."""
