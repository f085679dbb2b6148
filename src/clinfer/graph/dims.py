"""Symbolic dimensions: whole numbers that are formulas of a model's free dimensions.

Arithmetic builds formulas. A comparison that the formula does not settle is answered from the present shape and
recorded as a guard, and a use as a plain number pins the value (`graph/guards.py`).
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

if TYPE_CHECKING:
    from clinfer.graph.guards import Guards

    _Whole = int  # To a type checker a Dim is an int. A real subclass would let NumPy and `range` read it unguarded.
else:
    _Whole = object

ACTIVE: ContextVar[Guards | None] = ContextVar("guards", default=None)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _remembered(function: _Function) -> _Function:
    return cast(_Function, functools.lru_cache(maxsize=1 << 14)(function))


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A factor of a formula: a free dimension, or a quotient that is rounded down. `low` is None if it has no bound."""

    text: str
    low: int | None = field(compare=False)
    quotient: tuple[int, int] | None = field(default=None, compare=False)


Monomial = tuple[Atom, ...]


@_remembered
def _sum(a: int, b: int) -> int:
    return from_terms([*terms_of(a).items(), *terms_of(b).items()])


@_remembered
def _product(a: int, b: int) -> int:
    return from_terms((tuple(sorted(x + y)), m * n) for x, m in terms_of(a).items() for y, n in terms_of(b).items())


def _symbolic(exact: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Dim, other: Any) -> Any:
        if isinstance(other, Dim | int | np.integer):
            other = other if isinstance(other, Dim) else int(other)
            return exact(other, self) if swapped else exact(self, other)
        if isinstance(other, float | np.generic | np.ndarray):
            return plain(other, int(self)) if swapped else plain(int(self), other)
        return NotImplemented

    return method


class Dim(_Whole):
    """A polynomial of atoms with whole coefficients, in a normal form: equal texts are equal for every shape."""

    __array_priority__ = 100.0

    terms: Mapping[Monomial, int]
    text: str

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"⟦{self.text}⟧"

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, np.ndarray):
            return int(self) == other
        if isinstance(other, Dim) and self.text == other.text:
            return True
        guards = ACTIVE.get()
        if guards is None or guards.settled or not isinstance(other, Dim | int | float | np.number):
            return False
        if isinstance(other, float | np.floating) and not other.is_integer():
            return False
        return guards.is_zero(self - (other if isinstance(other, Dim) else int(other)))

    def __ne__(self, other: object) -> Any:
        return int(self) != other if isinstance(other, np.ndarray) else not self == other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return _guards(self).pinned(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(int(self), dtype)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pow__(self, power: Any) -> Any:  # type: ignore[override]
        return math.prod([self] * power) if type(power) is int and 0 <= power <= 8 else int(self) ** power

    def __rpow__(self, base: Any) -> Any:  # type: ignore[override]
        return base ** int(self)

    __add__ = __radd__ = _symbolic(_sum, operator.add)
    __mul__ = __rmul__ = _symbolic(_product, operator.mul)
    __sub__, __rsub__ = (_symbolic(lambda a, b: a + b * -1, operator.sub, each) for each in (False, True))
    __floordiv__, __rfloordiv__ = (_symbolic(lambda a, b: _floor(a, b), operator.floordiv, n) for n in (False, True))
    __mod__, __rmod__ = (_symbolic(lambda a, b: a - a // b * b, operator.mod, each) for each in (False, True))
    __divmod__, __rdivmod__ = (_symbolic(lambda a, b: (a // b, a % b), divmod, each) for each in (False, True))
    __truediv__, __rtruediv__ = (_symbolic(lambda a, b: int(a) / int(b), operator.truediv, n) for n in (False, True))
    __ge__, __le__ = (_symbolic(lambda a, b: _holds(a - b), operator.ge, each) for each in (False, True))
    __gt__, __lt__ = (_symbolic(lambda a, b: _holds(a - b - 1), operator.gt, each) for each in (False, True))


def _guards(size: int) -> Guards:
    guards = ACTIVE.get()
    if guards is None:
        raise TypeError(f"{size} has no value outside a compilation")
    return guards


def _holds(size: int) -> bool:
    """Whether it is 0 or more."""
    return never_negative(size) or (not never_negative(-1 - size) and _guards(size).is_not_negative(size))


def terms_of(size: int) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): size} if size else {}


def from_terms(pairs: Iterable[tuple[Monomial, int]]) -> int:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    terms = {monomial: totals[monomial] for monomial in sorted(totals, key=_order, reverse=True) if totals[monomial]}
    if not any(terms):
        return terms.get((), 0)
    dim = Dim()
    dim.terms = terms
    dim.text = " + ".join(
        "*".join([str(count)] * (count != 1 or not monomial) + [atom.text for atom in monomial])
        for monomial, count in terms.items()
    ).replace("+ -", "- ")
    return dim


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [atom.text for atom in monomial]


def symbol(number: int, typical: int) -> Dim:
    """A free dimension, which is 1 or more. Schedules are chosen to suit its typical value."""
    dim = from_terms([((Atom(f"d{number}_{typical}", 1),), 1)])
    assert isinstance(dim, Dim)
    return dim


@_remembered
def _long_division(size: int, divisor: int) -> tuple[int, int]:
    """Formulas such that size = quotient × divisor + remainder, with as little as can be in the remainder."""
    leading, factor = next(iter(terms_of(divisor).items()))
    quotient = remainder = 0
    while not same(size, 0):
        monomial, count = next(iter(terms_of(size).items()))
        rest = Counter(monomial)
        rest.subtract(leading)
        if count % factor or min(rest.values(), default=0) < 0:
            term = from_terms([(monomial, count)])
            remainder, size = remainder + term, size - term
        else:
            term = from_terms([(tuple(sorted(rest.elements())), count // factor)])
            quotient, size = quotient + term, size - term * divisor
    return quotient, remainder


def exact_quotient(size: int, divisor: int) -> int | None:
    """None unless the divisor divides the formula itself, and so every value of it."""
    quotient, remainder = _long_division(size, divisor)
    return quotient if same(remainder, 0) else None


def _floor(size: int, divisor: int) -> int:
    if divisor == 0:
        raise ZeroDivisionError("division by zero")
    if (exact := exact_quotient(size, divisor)) is not None:
        return exact
    quotient = _rounded(size, divisor) if divisor > 0 else _rounded(-size, -divisor)
    guards = ACTIVE.get()
    return substituted(quotient, guards.replacements, nested=False) if guards and guards.replacements else quotient


@_remembered
def _rounded(size: int, divisor: int) -> int:
    """The divisor is positive."""
    if isinstance(divisor, Dim):
        whole, remainder = _long_division(size, divisor)
        if same(remainder, -1) or (never_negative(-1 - remainder) and never_negative(remainder + divisor)):
            return whole - 1
        if never_negative(remainder) and never_negative(divisor - 1 - remainder):
            return whole
        return _quotient(size, divisor, 0 if never_negative(size) else None)
    terms = terms_of(size)
    whole = from_terms((monomial, count // divisor) for monomial, count in terms.items())
    rest = {monomial: count % divisor for monomial, count in terms.items() if count % divisor}
    if not any(rest):
        return whole
    common = math.gcd(divisor, *(count for monomial, count in rest.items() if monomial))
    size, divisor = from_terms((monomial, count // common) for monomial, count in rest.items()), divisor // common
    for monomial, count in terms_of(size).items():
        if count == 1 and len(monomial) == 1 and (inner := monomial[0].quotient) and not isinstance(inner[1], Dim):
            others = size - from_terms([(monomial, 1)])
            return whole + _rounded(inner[0] + others * inner[1], divisor * inner[1])
    low = _lowest(size)
    return whole + _quotient(size, divisor, None if low is None else low // divisor)


def _quotient(size: int, divisor: int, low: int | None) -> int:
    return from_terms([((Atom(f"(({formula(size)})//({formula(divisor)}))", low, (size, divisor)),), 1)])


def _lowest(size: int) -> int | None:
    """A lower bound, if the formula only grows as its atoms do."""
    total = 0
    for monomial, count in terms_of(size).items():
        lows = [atom.low for atom in monomial]
        if None in lows:
            return None
        shifted = (from_terms([((atom,), 1), ((), atom.low or 0)]) for atom in monomial)
        total += math.prod(shifted, start=count)
    terms = terms_of(total)
    return terms.get((), 0) if all(count > 0 for monomial, count in terms.items() if monomial) else None


@_remembered
def never_negative(size: int) -> bool:
    """Whether it can be shown to be 0 or more for every shape."""
    if not isinstance(size, Dim):
        return size >= 0
    low = _lowest(size)
    if low is not None and low >= 0:
        return True
    for atom in sorted({atom for monomial in size.terms for atom in monomial}, key=lambda a: (-len(a.text), a.text)):
        if not atom.quotient or isinstance(atom.quotient[1], Dim) or any(m.count(atom) > 1 for m in size.terms):
            continue
        dividend, divisor = atom.quotient
        factor = from_terms((tuple(a for a in m if a != atom), n) for m, n in size.terms.items() if atom in m)
        rest = from_terms((m, n) for m, n in size.terms.items() if atom not in m)
        if never_negative(factor) or never_negative(-factor):
            bound = dividend - (divisor - 1) * never_negative(factor)
            return never_negative(factor * bound + rest * divisor + divisor - 1)
    return False


def same(a: Any, b: Any) -> bool:
    """Whether two numbers, or nested tuples of them, are equal for every shape. It records no guard."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Dim) or isinstance(b, Dim):
        return isinstance(a, Dim) and isinstance(b, Dim) and a.text == b.text
    return bool(a == b)


def dims_in(value: Any) -> Iterator[Dim]:
    """Those in a number or in nested tuples and lists."""
    if isinstance(value, Dim):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from dims_in(each)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Dim) or (isinstance(value, tuple | list) and any(map(is_symbolic, value)))


def whole(number: Any) -> int:
    """`int` that leaves a formula as it is."""
    return number if isinstance(number, Dim) else int(number)


def symbols_in(size: int) -> list[Atom]:
    atoms = (atom for monomial in terms_of(size) for atom in monomial)
    nested = ([*symbols_in(a.quotient[0]), *symbols_in(a.quotient[1])] if a.quotient else [a] for a in atoms)
    return sorted({atom for each in nested for atom in each})


def substituted(size: int, replacements: Mapping[Atom, int], nested: bool = True) -> int:
    def value(atom: Atom) -> int:
        if atom in replacements:
            return replacements[atom]
        if nested and atom.quotient:
            return substituted(atom.quotient[0], replacements) // substituted(atom.quotient[1], replacements)
        return from_terms([((atom,), 1)])

    return sum(math.prod(map(value, monomial), start=count) for monomial, count in terms_of(size).items())


def value_of(value: Any, values: Mapping[str, Any]) -> Any:
    """A number, or nested tuples of them, with the free dimensions given. Those may be arrays."""
    if type(value) is tuple:
        return tuple(value_of(each, values) for each in value)
    if not isinstance(value, Dim):
        return value

    def of(atom: Atom) -> Any:
        return operator.floordiv(*value_of(atom.quotient, values)) if atom.quotient else values[atom.text]

    return sum(math.prod(map(of, monomial), start=count) for monomial, count in value.terms.items())


@_remembered
def typical(size: int) -> int:
    """The value of an extent that a schedule should suit. It depends on the size class, not on the present shape."""
    if not isinstance(size, Dim):
        return size
    try:
        return max(int(value_of(size, {each.text: int(each.text.partition("_")[2]) for each in symbols_in(size)})), 1)
    except ZeroDivisionError:
        return 1


def formula(size: int) -> str:
    """In Python's syntax."""
    return size.text if isinstance(size, Dim) else str(size)


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: _rounded,
}


@_remembered
def parse(text: str) -> int:
    """The inverse of `formula`."""

    def read(node: ast.expr) -> int:
        match node:
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.Name(name):
                return symbol(*map(int, name[1:].split("_")))
            case ast.Constant(int(number)):
                return number
        raise ValueError(f"{text!r} is no formula")

    return read(ast.parse(text, mode="eval").body)
