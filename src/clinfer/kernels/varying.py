"""Numbers that differ between the shapes seen so far.

A `Varying` carries its value for the shape at hand and for some earlier ones. Kernels are simplified only by facts
that hold for all of them, so the result is always right for this shape and very likely the same text for the next.
What is left of a `Varying` in the text becomes a kernel argument.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

PLACEHOLDER = re.compile("⟦(.*?)⟧")


class Varying:
    """`samples[0]` is the present value. `factor` divides every value that it could ever take.

    `origin` tells apart results of rounding, which are often equal by chance. It is 0 for all others.
    """

    __slots__ = ("factor", "origin", "samples")

    def __init__(self, samples: tuple[Any, ...], factor: int = 1, origin: int = 0) -> None:
        self.samples = samples
        self.factor = factor
        self.origin = origin

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varying) and (self.samples, self.origin) == (other.samples, other.origin)

    def __hash__(self) -> int:
        return hash(self.samples)

    def __repr__(self) -> str:
        return f"⟦{','.join(map(repr, (*self.samples, self.origin)))}⟧"

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Varying):
            return NotImplemented
        return self if other == 0 else _combine(operator.add, self, other, math.gcd(self.factor, _factor(other)))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Varying):
            return NotImplemented
        if other == 0 or other == 1:
            return self if other == 1 else 0
        return _combine(operator.mul, self, other, self.factor * _factor(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = divides(other, self) and self.factor % _factor(other) == 0
        return _combine(operator.floordiv, self, other, self.factor // _factor(other) if exact else 1)

    def __rfloordiv__(self, other: Size) -> Size:
        return _combine(operator.floordiv, other, self, 1)

    def __mod__(self, other: Size) -> Size:
        return 0 if divides(other, self) else _combine(operator.mod, self, other, 1)

    def __rmod__(self, other: Size) -> Size:
        return _combine(operator.mod, other, self, 1)


Size = int | Varying


def _factor(size: Size) -> int:
    return size.factor if isinstance(size, Varying) else abs(size)


def _pairs(a: Size, b: Size) -> Iterable[tuple[int, int]]:
    if isinstance(a, Varying):
        return zip(a.samples, b.samples if isinstance(b, Varying) else itertools.repeat(b), strict=False)
    return zip(itertools.repeat(a), b.samples) if isinstance(b, Varying) else [(a, b)]


def _combine(function: Callable[[int, int], int], a: Size, b: Size, factor: int) -> Size:
    samples = tuple(itertools.starmap(function, _pairs(a, b)))
    # Rounding can make unequal extents equal by chance, and the next shape would then need another program.
    rounds = function in (operator.floordiv, operator.mod) and not divides(b, a)
    inherits = function in (operator.add, operator.mul) and (is_rounded(a) or is_rounded(b))
    if factor and (rounds or inherits):
        return Varying(samples, factor, hash((function.__name__, repr(a), repr(b))))
    return samples[0] if len(set(samples)) == 1 else Varying(samples, factor)


def is_rounded(size: Size) -> bool:
    """Whether it follows from rounding a varying extent, so that what holds for its samples may not last."""
    return isinstance(size, Varying) and size.origin != 0


def present(size: Size) -> int:
    return int(size.samples[0]) if isinstance(size, Varying) else size


def typical(size: Size) -> int:
    """What a schedule should suit. The first few shapes may all be small, which says little of the next."""
    return int(max(*size.samples, 64)) if isinstance(size, Varying) else size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def blocks(size: Size, block: Size) -> Size:
    """How many blocks cover the size."""
    return size // block if divides(block, size) else (size + (block - 1)) // block


def divides(divisor: Size, size: Size) -> bool:
    if isinstance(divisor, int):
        return _factor(size) % divisor == 0
    return size == 0 or (isinstance(size, Varying) and all(y % x == 0 for x, y in _pairs(divisor, size)))


def common_divisor(a: Size, b: Size) -> Size:
    return a if divides(a, b) else math.gcd(_factor(a), _factor(b))


def surely_at_most(a: Size, b: Size) -> bool:
    """No constant bounds a varying extent, however small its samples."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if isinstance(b, int) or (isinstance(a, int) and a > _factor(b)):
        return False
    return all(x <= y for x, y in _pairs(a, b))


def widest(size: Size, limit: int) -> int:
    """The most lanes, up to a power of two, that divide the size."""
    return math.gcd(_factor(size), limit)
