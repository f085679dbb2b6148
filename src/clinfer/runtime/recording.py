"""What may watch a run. The plain recorder watches nothing and costs nothing."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from clinfer.executable import Dispatch
from clinfer.graph import Layer
from clinfer.opencl import Context, Queue

if TYPE_CHECKING:
    from clinfer.runtime.executor import Executor


class Recorder:
    """What a run tells of itself as it goes. This one ignores it all."""

    times_kernels = False
    reads_arena = False
    """Whether outputs must be left in the arena, to be read there after the run."""
    refuses_bad_indices = True
    """Otherwise the run goes on with the first element, which a kernel takes in place of one out of range."""

    def queue(self, context: Context) -> Queue:
        return context.queue

    def launched(self, dispatches: Sequence[Dispatch], dims: Mapping[str, int]) -> None:
        pass

    def timed(self, dispatches: Sequence[Dispatch], dims: Mapping[str, int], times: Sequence[int]) -> None:
        """Of kernels that went through no queue: the host's clock before each and after the last."""

    def ran(self, executor: "Executor", given: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        """A stage's commands have ended. Its host step comes next."""

    def mark(self, kind: Literal["upload", "download"] | None = None) -> None:
        """The time since the last mark went on that, outside any queue."""

    def on_host(self, layers: Iterable[Layer]) -> AbstractContextManager[None]:
        return nullcontext()


UNWATCHED = Recorder()
