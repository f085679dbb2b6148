"""What the estimates of Hopper's templates know of a contraction."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from clinfer.kernels.computation import Computation
from clinfer.kernels.product import Product
from clinfer.kernels.row_sums import row_sums_in
from clinfer.kernels.sizes import is_fixed, typical
from clinfer.kernels.values import BYTES

_Choice = TypeVar("_Choice")
_COSTLY = ("erf", "tanh", "sigmoid", "exp", "div")


class Window(NamedTuple):
    """A convolution's window over a picture."""

    size: tuple[int, ...]
    dilations: tuple[int, ...]


class Problem(NamedTuple):
    """A contraction at its typical sizes. The `depth` and a `run` of it count in bytes."""

    batch: int
    rows: int
    columns: int
    depth: int
    run: int
    picture: tuple[int, ...]
    """The count, height and width of the results, if there is a window."""
    window: Window | None
    """Of a convolution that moves by one pixel over a picture."""
    is_copied: bool
    """Whether the left operand needs no arithmetic on its way to local memory."""
    tail: int
    """About the instructions for each result that are fused after it."""
    element: int
    """The bytes of an operand's element."""
    addends: int
    """The tensors of the result's size that the tail reads."""
    is_free: bool = False
    """Whether the rows follow a free dimension."""
    sums_rows: bool = False
    """Whether it also sums the left operand's rows, for a norm."""

    @classmethod
    def of(cls, computation: Computation, stored: str) -> "Problem":
        product, step, element = Product(computation), computation.main, BYTES[stored]
        batch, rows, columns, depth = product.typical_sizes()
        slides = len(product.window) == 2 and is_fixed(*product.window) and step.attr("strides") == (1, 1)
        window = Window(product.window, step.attr("dilations")) if slides and math.prod(product.window) > 1 else None
        picture = tuple(map(typical, step.shape[:-1])) if window else ()
        copied = computation.memory_behind(step.inputs[0]) is not None and product.left_bytes == element
        tail = sum(4 if each.op in _COSTLY else 1 for each in computation.steps if each.member) - 1
        run = typical(product.run) * element
        behind = computation.memory_behind(step.inputs[0])
        addends = sum(x.op == "input" and x.size == step.size and n != behind for n, x in enumerate(computation.steps))
        return cls(
            batch,
            rows,
            columns,
            depth * element,
            run,
            picture,
            window,
            copied,
            tail,
            element,
            addends,
            not is_fixed(product.rows),
            bool(row_sums_in(computation)),
        )

    def averaged(self, cycles: Callable[[_Choice, "Problem"], float]) -> Callable[[_Choice], float]:
        """An estimate for the whole size class, so that no schedule wins by filling one size's last wave."""
        sizes = [(self, 1.0), *((self._scaled(each), 0.5 / each) for each in (0.7, 1.5) if self.is_free)]
        return lambda schedule: sum(weight * cycles(schedule, problem) for problem, weight in sizes)

    def _scaled(self, factor: float) -> "Problem":
        images, *sides = self.picture or (1,)
        picture = (
            (math.ceil(factor * images), *sides) if images > 1 else (1, *(math.ceil(n * factor**0.5) for n in sides))
        )
        return self._replace(rows=math.ceil(factor * self.rows), picture=picture)
