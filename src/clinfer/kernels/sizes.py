"""What a template may know of an extent, which is a number or a formula of free dimensions.

Kernels are simplified only by facts that hold for every shape. A formula that is left in the text becomes a variable,
which the kernel reads from the table of sizes.
"""

import math
from collections.abc import Iterable

from clinfer.graph.dims import ACTIVE, exact_quotient, is_symbolic, never_negative, terms_of, typical

__all__ = [
    "Size",
    "blocks",
    "common_divisor",
    "divides",
    "divides_by_formula",
    "is_fixed",
    "product",
    "surely_at_most",
    "typical",
    "widest",
]

Size = int
"""An int that may be a `Dim`."""


def is_fixed(*sizes: Size) -> bool:
    return not is_symbolic(sizes)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def blocks(size: Size, block: Size) -> Size:
    """How many blocks cover the size."""
    return (size + (block - 1)) // block


def _factor(size: Size) -> int:
    """What divides every value of it."""
    return math.gcd(*terms_of(size).values())


def divides(divisor: Size, size: Size) -> bool:
    return _factor(size) % divisor == 0 if is_fixed(divisor) else exact_quotient(size, divisor) is not None


def divides_by_formula(code: str) -> bool:
    """Whether a kernel's text has a quotient or a remainder whose divisor is known only when it runs."""
    return " / ⟦" in code or " % ⟦" in code


def common_divisor(a: Size, b: Size) -> Size:
    return a if divides(a, b) else math.gcd(_factor(a), _factor(b))


def surely_at_most(a: Size, b: Size) -> bool:
    """By the formulas, or by a guard that is there already."""
    if type(gap := b - a) is int:
        return gap >= 0
    guards = ACTIVE.get()
    return never_negative(gap) or (guards is not None and guards.implies(gap))


def widest(size: Size, limit: int) -> int:
    """The most lanes, up to a power of two, that divide the size."""
    return math.gcd(_factor(size), limit)
