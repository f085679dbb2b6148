"""Constants on the device, packed for their schedule and shared between plans."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.graph import Array, Constant
from clinfer.kernels import KernelCode
from clinfer.kernels.packing import Panels
from clinfer.opencl import Buffer, Context, Image
from clinfer.runtime.describe import Work
from clinfer.runtime.refusals import WeightsTooLarge

_VERDICTS_KEPT = 1 << 14


class Weights:
    """A buffer lives as long as some plan holds it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: WeakValueDictionary[object, Buffer | Image] = WeakValueDictionary()
        self._verdicts: dict[object, Any] = {}

    def of(self, work: Work, code: KernelCode) -> list[Buffer | Image | None]:
        """For each of the kernel's inputs its buffer, or None if it is no constant."""
        steps = work.computation.steps
        return [
            self._get(tensor.constant, code.packings.get(number), steps[number].attr("stored"))
            if tensor.constant
            else None
            for tensor, number in zip(work.inputs, work.computation.buffers, strict=True)
        ]

    def _get(self, constant: Constant, packing: Panels | None, dtype: str) -> Buffer | Image:
        key = (constant.key, packing, dtype)
        buffer = self._buffers.get(key)
        if buffer is None:
            if packing and math.prod(packing.shape) >= 2**31:
                raise UnsupportedError(
                    f"weights of shape {constant.shape} are too large for 32-bit indices once packed"
                )
            if packing and math.prod(packing.shape) * np.dtype(dtype).itemsize > self._context.device.max_allocation:
                raise WeightsTooLarge(constant.shape, math.prod(constant.shape) * constant.dtype.itemsize)
            array = packing.pack(constant.array(), dtype) if packing else np.asarray(constant.array(), dtype)
            buffer = self._image(array, packing) if packing and packing.image_width else self._context.upload(array)
            self._buffers[key] = buffer
        return buffer

    def _image(self, packed: Array, packing: Panels) -> Image:
        image = self._context.image(packing.image_width, packing.image_height, 4, packed.dtype)
        self._context.queue.write(image, np.resize(packed, image.shape))
        return image

    def verdict(self, test: Callable[[Constant], Any], constant: Constant) -> Any:
        """Remembered, so that planning another shape does not read the weights again."""
        key = (test, constant.key)
        if key not in self._verdicts:
            if len(self._verdicts) >= _VERDICTS_KEPT:
                self._verdicts.clear()
            self._verdicts[key] = test(constant)
        return self._verdicts[key]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def release(self) -> None:
        for buffer in list(self._buffers.values()):
            buffer.release()
