"""Values known before a run.

A large one is a recipe, followed only when its numbers are needed. So planning a new shape does not touch the
weights, and the host keeps no second copy of what is on the device.
"""

from __future__ import annotations

import hashlib
import math
import uuid
from collections.abc import Callable

import numpy as np

from clinfer.graph.tensor import Array, DType, Shape

SMALL = 2048
"""Constants of up to this many elements are computed once and kept."""


class Constant:
    """Two constants with the same `key` hold the same numbers."""

    __slots__ = ("_array", "_compute", "_key", "_sources", "dtype", "shape")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        compute: Callable[..., Array],
        sources: tuple[Constant, ...] = (),
        recipe: object = None,
    ) -> None:
        """`compute` gets the arrays of `sources`. `recipe` names it by its repr; without one the constant is unique."""
        self.shape = shape
        self.dtype = dtype
        self._compute = compute
        self._sources = sources
        self._array: Array | None = None
        self._key: bytes | None = (
            uuid.uuid4().bytes if recipe is None else _digest(repr((recipe, [each.key for each in sources])).encode())
        )

    @classmethod
    def of(cls, array: Array) -> Constant:
        """A constant that is known by its contents."""
        constant = cls.__new__(cls)
        constant.shape, constant.dtype = array.shape, array.dtype
        constant._array, constant._key, constant._sources = array, None, ()
        return constant

    @property
    def key(self) -> bytes:
        if self._key is None:
            array = self.array()
            self._key = _digest(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        return self._key

    def array(self) -> Array:
        """The numbers. The caller must not change them."""
        if self._array is not None:
            return self._array
        known: dict[Constant, Array] = {}
        stack = [self]
        while stack:
            current = stack[-1]
            missing = [source for source in current._sources if source._array is None and source not in known]
            if missing:
                stack += missing
                continue
            stack.pop()
            if current not in known:
                arrays = (known[source] if source._array is None else source._array for source in current._sources)
                known[current] = np.asarray(current._compute(*arrays))
                if math.prod(current.shape) <= SMALL:
                    current._array, current._sources = known[current], ()
        return known[self]


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
