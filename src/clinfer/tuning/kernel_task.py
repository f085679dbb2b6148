"""A ready-made task for tuning a kernel of one's own."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clinfer.errors import OptionError
from clinfer.opencl import Buffer, Context, Image, Launch, Queue
from clinfer.tuning.task import Choice

Items = tuple[int, ...]
_GROUP_MACROS = ("GROUP_X", "GROUP_Y", "GROUP_Z")
_USUAL_GROUP = 64


class KernelTask:
    """A task that searches the work-group size of the kernel `name`, and the values of macros in its source."""

    def __init__(
        self,
        context: Context,
        source: str,
        name: str,
        *,
        items: Items | Callable[[Mapping[str, int]], Items],
        arguments: Sequence[NDArray[Any] | np.generic],
        outputs: Sequence[int],
        defines: Mapping[str, Sequence[int]] | None = None,
        group_sizes: Sequence[Items] | None = None,
        guarded: bool = False,
        options: str = "",
        tolerance: float = 1e-4,
        uses: int = 1,
    ) -> None:
        self._context, self._source, self._options, self._guarded = context, source, options, guarded
        self._items = items if callable(items) else lambda _: items
        self._arguments, self._outputs = list(arguments), list(outputs)
        self._defines = {macro: [int(value) for value in values] for macro, values in (defines or {}).items()}
        self._group_sizes = None if group_sizes is None else [_three(size) for size in group_sizes]
        self._buffers: dict[int, Buffer] = {}
        self.label, self.tolerance, self.uses = name, tolerance, uses
        self._check()

        first = {macro: values[0] for macro, values in self._defines.items()}
        sizes = self._sizes(first)
        if not sizes:
            raise OptionError(f"no work-group size fits both {context.device} and {self._items(first)} items")
        self.default = Choice(sizes[0], _schedule(first))
        signature = [
            f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"{value.dtype}({value})"
            for value in self._arguments
        ]
        extent = [int(count) for count in self._items(first)]
        self.key = repr((name, source, options, extent, signature, self._defines, self._group_sizes, guarded))

    def launch(self, choice: Choice | None, *arguments: Buffer | Image | np.generic) -> Launch:
        """The kernel built as `choice` says, or by default for None, and bound to real arguments."""
        choice = choice or self.default
        values = self._values(choice)
        items = self._items(values)
        if not self._covers(choice.group_size, items):
            raise OptionError(f"groups of {choice.group_size} do not divide the {items} items of {self.label}")
        sizes = {macro: n for macro, n in zip(_GROUP_MACROS, choice.group_size, strict=True) if macro in self._source}
        flags = [f"-D {macro}={value}" for macro, value in (values | sizes).items()]
        kernel = self._context.program(self._source, " ".join([self._options, *flags])).kernel(self.label)
        size = choice.group_size[: len(items)]
        groups = tuple(-(-count // step) for count, step in zip(items, size, strict=True))
        return Launch(kernel.bind(*arguments), groups, size)

    def accepts(self, choice: Choice) -> bool:
        """Whether the kernel can be launched as a stored choice says."""
        try:
            return self._covers(choice.group_size, self._items(self._values(choice)))
        except OptionError:
            return False

    def candidates(self, best: Choice) -> list[Choice]:
        """Every combination: first those that differ from the best in the fewest settings, large steps included."""
        settings = [*best.group_size, *self._values(best).values()]
        ranked = []
        for combination in itertools.product(*self._defines.values()):
            values = dict(zip(self._defines, combination, strict=True))
            for size in self._sizes(values):
                changes = sum(old != new for old, new in zip(settings, (*size, *combination), strict=True))
                stride = sum(abs(math.log2(new / old)) for old, new in zip(best.group_size, size, strict=True))
                ranked.append(((changes, stride), Choice(size, _schedule(values))))
        return [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])]

    def prepare(self, choice: Choice) -> "_BoundKernel":
        arrays = {index: value for index, value in enumerate(self._arguments) if isinstance(value, np.ndarray)}
        if not self._buffers:
            self._buffers = {index: self._context.upload(array) for index, array in arrays.items()}
        bound = [
            value if isinstance(value, np.generic) else self._buffers[index]
            for index, value in enumerate(self._arguments)
        ]
        outputs = [(self._buffers[index], arrays[index]) for index in self._outputs]
        return _BoundKernel([self.launch(choice, *bound)], self._context.queue, outputs)

    def release(self) -> None:
        for buffer in self._buffers.values():
            buffer.release()
        self._buffers = {}

    def _check(self) -> None:
        if not all(isinstance(value, np.ndarray | np.generic) for value in self._arguments):
            raise OptionError("arguments are NumPy arrays and NumPy scalars such as np.int32(1)")
        arrays = [index for index, value in enumerate(self._arguments) if isinstance(value, np.ndarray)]
        if not self._outputs or not set(self._outputs) <= set(arrays):
            raise OptionError(f"outputs are one or more of the arrays' positions {arrays}, not {self._outputs}")
        for macro, values in self._defines.items():
            if not macro.isidentifier() or not values:
                raise OptionError(f"defines needs a macro's name and at least one value, not {macro!r}: {values}")

    def _values(self, choice: Choice) -> dict[str, int]:
        """The macros of a choice. It may come from a file, so only what was offered passes."""
        offered = {f"{macro}={value}": (macro, value) for macro, values in self._defines.items() for value in values}
        settings = choice.schedule.split()
        chosen = dict(offered[setting] for setting in settings if setting in offered)
        if not len(chosen) == len(settings) == len(self._defines):
            raise OptionError(f"{choice.schedule!r} is no schedule of {self.label}")
        return {macro: chosen[macro] for macro in self._defines}

    def _sizes(self, values: Mapping[str, int]) -> list[tuple[int, int, int]]:
        device, items = self._context.device, self._items(values)
        sizes = self._group_sizes
        if sizes is None:
            powers = [[2**power for power in range(int(count - 1).bit_length() + 1)] for count in _three(items)]
            sizes = [_three(size) for size in itertools.product(*powers)]
            sizes.sort(key=lambda size: (abs(math.log2(math.prod(size) / _USUAL_GROUP)), size[::-1]))
        return [
            size
            for size in sizes
            if math.prod(size) <= device.max_group_size
            and all(step <= limit for step, limit in zip(size, device.max_item_sizes, strict=False))
            and self._covers(size, items)
        ]

    def _covers(self, size: tuple[int, int, int], items: Items) -> bool:
        divides = all(count % step == 0 for count, step in zip(items, size, strict=False))
        return (self._guarded or divides) and math.prod(size[len(items) :]) == 1


@dataclass(frozen=True)
class _BoundKernel:
    """The trial of a `KernelTask`: one build of its kernel, bound to the test data."""

    launches: list[Launch]
    queue: Queue
    outputs: list[tuple[Buffer, NDArray[Any]]]

    def reset(self) -> None:
        # The given contents rather than poison, since a kernel may update its output in place.
        for buffer, initial in self.outputs:
            self.queue.write(buffer, initial)

    def result(self) -> list[NDArray[Any]]:
        results = [np.empty(initial.shape, initial.dtype.newbyteorder("=")) for _, initial in self.outputs]
        for (buffer, _), result in zip(self.outputs, results, strict=True):
            self.queue.read(buffer, result)
        return results


def _three(extent: Items) -> tuple[int, int, int]:
    if not 1 <= len(extent) <= 3 or min(extent) < 1:
        raise OptionError(f"items and work-group sizes are one to three positive numbers, not {extent}")
    x, y, z = (*extent, 1, 1)[:3]
    return int(x), int(y), int(z)


def _schedule(values: Mapping[str, int]) -> str:
    return " ".join(f"{macro}={value}" for macro, value in values.items())
