"""Formulas and guards against plain integers: what is concluded at one shape must hold at all that pass its guards."""

import itertools
import operator
import random

import numpy as np
import pytest

from clinfer.errors import LimitError
from clinfer.executable import Signature
from clinfer.graph.dims import Dim, exact_quotient, formula, never_negative, parse, same, substituted, symbol, value_of
from clinfer.graph.guards import Guards
from clinfer.graph.limits import within

SYMBOLS = A, B, C = tuple(symbol(number, 8) for number in range(3))
POINTS = [*itertools.product((1, 2, 3, 4, 7, 8), repeat=3), (12, 12, 12), (33, 1, 16), (1, 100, 5), (97, 64, 1000)]
ARITHMETIC = (operator.add, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
COMPARISONS = (operator.eq, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def expression(chance, depth, operators=ARITHMETIC):
    """A function of three numbers or formulas."""
    if not depth or chance.random() < 0.15:
        at, number = chance.randrange(5), chance.choice((-3, -1, 1, 2, 2, 3, 4, 6, 8))
        return lambda sizes: sizes[at] if at < 3 else number
    apply, left = chance.choice(operators), expression(chance, depth - 1, operators)
    by_number = apply in (operator.floordiv, operator.mod) and chance.random() < 0.7
    number, right = chance.choice((2, 2, 3, 4, 8, -2)), expression(chance, depth - 1, operators)
    return lambda sizes: apply(left(sizes), number if by_number else right(sizes))


def named(point):
    return {each.text: value for each, value in zip(SYMBOLS, point, strict=True)}


def guards_at(point):
    guards = Guards()
    guards.values = named(point)
    return guards


def signature_of(guards):
    return Signature({"x": SYMBOLS}, {}, {}, guards.recorded(), dict(zip(SYMBOLS, "abc", strict=True)), {})


def passing(guards, formulas=()):
    """The points that pass, each with the values of the formulas as a run would get them."""
    match = signature_of(guards).matcher(formulas)
    found = ((point, match({"x": np.broadcast_to(0, point)})) for point in POINTS)
    return {point: numbers for point, numbers in found if numbers is not None}


def traced(seeds, depth=4):
    for seed in seeds:
        chance = random.Random(seed)
        function, point = expression(chance, depth), chance.choice(POINTS)
        guards = guards_at(point)
        try:
            with guards.active():
                size = function(SYMBOLS)
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                function(point)
            continue
        yield seed, function, point, guards, size


def test_a_formula_has_the_value_of_its_expression(seeds=range(600)):
    for seed, function, first, guards, size in traced(seeds):
        found = passing(guards, [size, parse(formula(size))])
        assert first in found, seed
        for point, numbers in found.items():
            assert numbers == (function(point),) * 2, (seed, point)
        assert value_of(size, named(first)) == function(first), seed


def test_a_bound_that_is_proved_holds(seeds=range(600)):
    proved = 0
    for seed, _, _, guards, size in traced(seeds, depth=3):
        values = [numbers[0] for numbers in passing(guards, [size]).values()]
        assert not never_negative(size - min(values) - 1), seed
        assert not never_negative(max(values) - 1 - size), seed
        proved += isinstance(size, Dim) and never_negative(size - min(values))
    assert proved > len(seeds) // 5


def test_equal_polynomials_have_one_form(seeds=range(200)):
    for seed in seeds:
        chance = random.Random(seed)
        x, y, z = (expression(chance, 2, (operator.add, operator.sub, operator.mul))(SYMBOLS) for _ in "xyz")
        x, n = x + A // 3, chance.randint(2, 9)
        assert same((x + y) * z, z * y + x * z) and same(x - y + y, x), seed
        assert same(y, 0) or same(exact_quotient(x * y, y), x), seed
        assert same((x * n + n - 1) // n, x) and same((x * n + 1) % n, 1), seed


@pytest.mark.parametrize(
    ("left", "right"),
    [((A + 1) // 2 // 2, (A + 1) // 4), (((A + 1) // 2 + 1) // 2, (A + 3) // 4), ((A * B - 1) // B, A - 1)],
)
def test_quotients_simplify(left, right):
    assert same(left, right)


def test_decisions_hold_wherever_their_guards_do(seeds=range(400)):
    """As a stage is traced: again and again, until the equalities are in the formulas."""
    solved = 0
    for seed in seeds:
        chance = random.Random(seed)
        tests = [(chance.choice(COMPARISONS), expression(chance, 2), expression(chance, 1)) for _ in range(3)]
        result, first = expression(chance, 3, (*ARITHMETIC, min, max)), chance.choice(POINTS)
        first = chance.choice((first, (first[0],) * 3))

        def decide(sizes, tests=tests, result=result):
            return [compare(left(sizes), right(sizes)) for compare, left, right in tests], result(sizes)

        try:
            wanted = decide(first)
        except ZeroDivisionError:
            continue
        guards = guards_at(first)
        with guards.active():
            for _ in range(12):
                answers, size = decide([substituted(each, guards.replacements) for each in SYMBOLS])
                assert answers == wanted[0], seed
                if not guards.solve():
                    break
        solved += bool(guards.replacements)
        found = passing(guards, [size])
        assert first in found or first not in POINTS, seed
        for point, numbers in found.items():
            assert decide(point) == (answers, *numbers), (seed, point)
        covered = signature_of(guards).covers({"x": list(np.transpose(POINTS))}, len(POINTS))
        assert list(itertools.compress(POINTS, covered)) == list(found), seed
    assert solved > len(seeds) // 10


PLAIN_USES = [int, float, range, np.zeros, "{:,}".format, lambda n: n / 2, lambda n: 0.5 * n, lambda n: 2**n]
PLAIN_USES += [lambda n: np.arange(9) == n, lambda n: n != np.arange(9), lambda n: np.arange(9) < n]


@pytest.mark.parametrize("use", PLAIN_USES)
def test_a_use_as_a_plain_number_pins(use):
    guards = guards_at((4, 2, 3))
    with guards.active():
        np.testing.assert_equal(use(A + 1), use(5))
        guards.solve()
    assert list(guards.pins) == [A.text]
    assert {point[0] for point in passing(guards)} == {4}


def test_a_limit_names_the_number_that_broke_it():
    with guards_at((4, 2, 3)).active(), pytest.raises(LimitError, match="4,000 is above"):
        within(A * 1000, 10, "elements")
