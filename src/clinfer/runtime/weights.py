"""Constants on the device, packed for their schedule and shared between plans."""

from weakref import WeakValueDictionary

import numpy as np

from clinfer.graph import Constant
from clinfer.kernels import KernelCode
from clinfer.kernels.packing import Panels
from clinfer.opencl import Buffer, Context
from clinfer.passes.precision import fits_half
from clinfer.runtime.describe import Work

_VERDICTS_KEPT = 1 << 14


class Weights:
    """A buffer lives as long as some plan holds it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: WeakValueDictionary[object, Buffer] = WeakValueDictionary()
        self._fits_half: dict[bytes, bool] = {}

    def of(self, work: Work, code: KernelCode) -> list[Buffer | None]:
        """For each of the kernel's inputs its buffer, or None if it is no constant."""
        steps = work.computation.steps
        return [
            tensor.constant and self._get(tensor.constant, code.packings.get(number), steps[number].attr("stored"))
            for tensor, number in zip(work.inputs, work.computation.buffers, strict=True)
        ]

    def _get(self, constant: Constant, packing: Panels | None, dtype: str) -> Buffer:
        key = (constant.key, packing, dtype)
        buffer = self._buffers.get(key)
        if buffer is None:
            array = packing.pack(constant.array(), dtype) if packing else np.asarray(constant.array(), dtype)
            buffer = self._buffers[key] = self._context.upload(array)
        return buffer

    def fits_half(self, constant: Constant) -> bool:
        if constant.key not in self._fits_half:
            if len(self._fits_half) >= _VERDICTS_KEPT:
                self._fits_half.clear()
            self._fits_half[constant.key] = fits_half(constant)
        return self._fits_half[constant.key]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def release(self) -> None:
        for buffer in list(self._buffers.values()):
            buffer.release()
