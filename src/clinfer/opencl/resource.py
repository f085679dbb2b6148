"""What buffers, images, programs, kernels and queues share: a handle that is given up at a known moment."""

import ctypes
from typing import Self
from weakref import WeakSet

from clinfer.errors import ClosedError
from clinfer.opencl.driver import Handle, calls


class Resource:
    """One reference to an OpenCL object, held until `release`, the release of its owner, or garbage collection."""

    def __init__(self, handle: Handle, owner: "Resource | None" = None) -> None:
        self._handle = handle
        self._parting: Handle = None
        self._dependents: WeakSet[Resource] = WeakSet()
        self._owner = owner
        if owner is not None:
            owner._dependents.add(self)

    @property
    def handle(self) -> Handle:
        """The pyopencl object."""
        if self._handle is None:
            raise ClosedError(f"this {type(self).__name__} was released, or its context was unloaded or closed")
        return self._handle

    @property
    def released(self) -> bool:
        return self._handle is None

    def release(self) -> None:
        """Give up the object and all that was made from it. Commands already enqueued still finish."""
        self._spare_if_forked()
        # Should Ctrl-C strike here, this counts as released, and the object lives on for the dependents left.
        self._parting, self._handle = self._parting if self._handle is None else self._handle, None
        for dependent in list(self._dependents):
            dependent._lose(self)
        self._dependents.clear()
        self._parting = self._owner = None

    def _spare_if_forked(self) -> None:
        """Releasing can wait for the driver's threads, which a forked child lacks. There, nothing is ever let go."""
        if calls.forked:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(vars(self).values())))

    __del__ = _spare_if_forked

    def _lose(self, needed: "Resource") -> None:
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
