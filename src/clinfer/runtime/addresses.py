"""Which of a session's chains may be launched without their buffers, under the quirk `fixed-addresses`."""

from collections.abc import Sequence
from weakref import WeakSet

from clinfer.opencl import Launch, OpenCLError, Queue
from clinfer.opencl.driver import activity


class Bound:
    """The launches of one executable with all their buffers, and the same with each chain's left out."""

    def __init__(self, whole: Sequence[Launch], short: Sequence[Launch]) -> None:
        self.whole, self.short = whole, short


class Addresses:
    """The executables whose chains have noted where their buffers lie.

    A driver may move one buffer to make room for another. So notes hold only while the process does nothing but run
    executables whose buffers have been on the device all at once.
    """

    def __init__(self) -> None:
        self._together: WeakSet[Bound] = WeakSet()
        self._noted: WeakSet[Bound] = WeakSet()
        self._ended_at = -2

    def begin(self) -> None:
        """Before a run."""
        if next(activity) != self._ended_at + 1:
            self.forget()

    def end(self) -> None:
        """After a run that touched no buffers but the session's."""
        self._ended_at = next(activity)

    def forget(self) -> None:
        if self._together:
            self._noted.clear()
            self._together.clear()

    def launches(self, bound: Bound, queue: Queue) -> Sequence[Launch]:
        """What to enqueue now."""
        if bound in self._noted:
            return bound.short
        if bound not in self._together:
            self._noted.clear()
            self._together.add(bound)
            launches = [launch for each in self._together for launch in each.whole]
            try:
                if len(launches) > 1:
                    queue._make_resident({memory for launch in launches for memory in launch.kernel._memory})
            except OpenCLError:  # There is no room for all.
                self.forget()
                return bound.whole
        self._noted.add(bound)
        return bound.whole
