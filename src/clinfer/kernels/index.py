"""Integer expressions for positions in tensors, kept simple enough to show what is contiguous and aligned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from clinfer.kernels.sizes import Size, common_divisor, divides, is_fixed, product, surely_at_most

LANE = "lane"


class IndexAtom(NamedTuple):
    """A number in [0, bound): a C variable, or `inner / divisor` or `inner % divisor` (its name is then the sign)."""

    name: str
    bound: Size
    inner: Index | None = None
    divisor: Size = 1

    def __str__(self) -> str:
        return self.name if self.inner is None else f"({self.inner.operand()} {self.name} {self.divisor})"


class Index:
    """An integer expression for a position: offset + Σ weight × atom. The variable `lane` stands for all the elements
    of a vector at once.
    """

    __slots__ = ("_hash", "has_lane", "offset", "terms")

    def __init__(self, offset: Size = 0, terms: dict[IndexAtom, Size] | None = None) -> None:
        self.offset = offset
        self.terms = terms or {}
        self.has_lane: bool = any(map(_has_lane, self.terms))
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.offset, frozenset(self.terms.items())))
        return self._hash

    def __str__(self) -> str:
        parts = [str(atom) if weight == 1 else f"{atom} * {weight}" for atom, weight in self.terms.items()]
        if self.offset != 0 or not parts:
            parts.append(str(self.offset))
        first, *others = parts
        return " ".join([first, *(f"- {part[1:]}" if part[0] == "-" else f"+ {part}" for part in others)])

    def operand(self) -> str:
        single = self.offset == 0 and list(self.terms.values()) == [1]
        return str(self) if single or not self.terms else f"({self})"

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms) if other != 0 else self
        terms = dict(self.terms)
        for atom, weight in other.terms.items():
            terms[atom] = terms[atom] + weight if atom in terms else weight
            if terms[atom] == 0:
                del terms[atom]
        return Index(self.offset + other.offset, terms)

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, scale: Size) -> Index:
        if scale in (0, 1):
            return self if scale == 1 else ZERO
        return Index(self.offset * scale, {atom: weight * scale for atom, weight in self.terms.items()})

    def __floordiv__(self, divisor: Size) -> Index:
        return self.divide(divisor)[0]

    def __mod__(self, divisor: Size) -> Index:
        return self.divide(divisor)[1]

    def divide(self, divisor: Size) -> tuple[Index, Index]:
        """Quotient and remainder of an index that is not negative."""
        if divisor == 1:
            return self, ZERO
        whole, rest = self._split(divisor)
        if rest.within(divisor):
            return whole, rest
        if not rest.at_least(0):
            whole, rest = ZERO, self
        for weight in rest.terms.values():
            unit = common_divisor(weight, divisor) if weight > 0 else 1
            if unit != 1 and unit != divisor:
                coarse, fine = rest._split(unit)
                if fine.within(unit):
                    quotient, remainder = coarse.divide(divisor // unit)
                    return whole + quotient, remainder * unit + fine
        inner, total = rest, divisor
        if rest.offset == 0 and len(rest.terms) == 1:
            ((atom, weight),) = rest.terms.items()
            if weight == 1 and atom.name == "/" and atom.inner is not None:
                inner, total = atom.inner, atom.divisor * divisor
        quotient = _single(IndexAtom("/", inner.highest() // total + 1, inner, total))
        return whole + quotient, _single(IndexAtom("%", divisor, rest, divisor))

    def _split(self, unit: Size) -> tuple[Index, Index]:
        """(coarse, fine) with self = coarse × unit + fine."""
        coarse = {atom: weight // unit for atom, weight in self.terms.items() if divides(unit, weight)}
        fine = {atom: weight for atom, weight in self.terms.items() if atom not in coarse}
        constant = is_fixed(unit, self.offset)
        steps = self.offset // unit if constant or divides(unit, self.offset) else 0
        if not surely_at_most(0, steps):
            steps = 0
        return Index(steps, coarse), Index(self.offset - steps * unit, fine)

    def lowest(self) -> Size:
        return sum(((atom.bound - 1) * weight for atom, weight in self.terms.items() if weight < 0), self.offset)

    def highest(self) -> Size:
        return sum(((atom.bound - 1) * weight for atom, weight in self.terms.items() if weight > 0), self.offset)

    def at_least(self, limit: Size) -> bool:
        return surely_at_most(limit, self.lowest())

    def below(self, limit: Size) -> bool:
        return surely_at_most(self.highest() + 1, limit)

    def within(self, extent: Size) -> bool:
        return self.at_least(0) and self.below(extent)

    def multiple_of(self, unit: int) -> bool:
        return divides(unit, self.offset) and all(divides(unit, weight) for weight in self.terms.values())

    def first_lane(self, apart: int = 1) -> Index | None:
        """Where a vector starts, if its lanes are so far apart."""
        rest = {atom: weight for atom, weight in self.terms.items() if atom.name != LANE}
        consecutive = any(atom.name == LANE and weight == apart for atom, weight in self.terms.items())
        return Index(self.offset, rest) if consecutive and not any(map(_has_lane, rest)) else None

    def with_lane(self, lane: Index) -> Index:
        if not self.has_lane:
            return self
        total = Index(self.offset)
        for atom, weight in self.terms.items():
            if atom.inner is not None:
                total += atom.inner.with_lane(lane).divide(atom.divisor)[atom.name == "%"] * weight
            else:
                total += (lane if atom.name == LANE else _single(atom)) * weight
        return total

    def rejoined(self) -> Index:
        """Turns (x / d) × d + x % d back into x."""
        for atom, weight in self.terms.items():
            if atom.name == "%" and atom.inner is not None:
                quotient = (atom.inner // atom.divisor) * (weight * atom.divisor)
                if all(self.terms.get(part) == scale for part, scale in quotient.terms.items()):
                    return (self - quotient - _single(atom) * weight + atom.inner * weight).rejoined()
        return self


def _has_lane(atom: IndexAtom) -> bool:
    return atom.name == LANE if atom.inner is None else atom.inner.has_lane


def _single(atom: IndexAtom) -> Index:
    return Index(0, {atom: 1})


ZERO = Index()
Position = tuple[Index, ...]


def variable(name: str, bound: Size) -> Index:
    return ZERO if bound == 1 else _single(IndexAtom(name, bound))


def vector(name: str, count: Size, lanes: int) -> Index:
    """The elements of the vector that the variable counts."""
    return variable(name, count) * lanes + variable(LANE, lanes)


def flatten(position: Sequence[Index], shape: Sequence[Size]) -> Index:
    flat = ZERO
    for coordinate, extent in zip(position, shape, strict=True):
        flat = (flat * extent + coordinate).rejoined()
    return flat


def unflatten(flat: Index, shape: Sequence[Size]) -> Position:
    """The flat index must lie inside the shape."""
    position = [ZERO] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes):
        flat, position[axis] = (ZERO, flat) if axis == axes[0] else flat.divide(shape[axis])
    return tuple(position)


def reshaped(position: Position, old: Sequence[Size], new: Sequence[Size]) -> Position:
    """The same element under another shape. Only the axes that merge or split are touched."""
    result: list[Index] = []
    start = 0
    for end in range(1, len(old) + 1):
        run = product(old[start:end])
        total: Size = 1
        for stop in range(len(result), len(new)):
            total = total * new[stop]
            if total == run and run != 1:
                result += unflatten(flatten(position[start:end], old[start:end]), new[len(result) : stop + 1])
                start = end
                break
    return (*result, *unflatten(flatten(position[start:], old[start:]), new[len(result) :]))
