"""Index expressions against brute force: whatever they are simplified to must mean the same for every value."""

import math
import random
import re

import numpy as np
import pytest

from clinfer.graph.dims import symbol, value_of
from clinfer.graph.guards import Guards
from clinfer.kernels.index import LANE, Index, flatten, reshaped, unflatten, variable, vector


def grid(bounds):
    return dict(zip(bounds, np.indices(tuple(bounds.values())), strict=True))


def computed(index, values, dims=None):
    """What the text gives in C, whose division differs from Python's for negative numbers."""
    for atom in index.terms:
        assert atom.inner is None or computed(atom.inner, values, dims).min() >= 0, atom
    text = re.sub("⟦(.*?)⟧", lambda found: f"({eval(found[1], dict(dims))})", str(index))
    return eval(text.replace("/", "//"), dict(values)) + 0 * next(iter(values.values()))


P, Q = symbol(0, 8), symbol(1, 8)
NUMBERS = (1, 2, 3, 4, 6, 8, 12)
FORMULAS = (P, Q, P, Q, 2 * P, 4 * Q, P * Q, P + 1, P + Q, (P + 1) // 2, (Q + 3) // 4, 2 * Q - 1)


def random_indices(chance, numbers):
    """The bounds of some variables, and indices of them, each with a number and its meaning on plain integers."""
    bounds = {"a": chance.choice(numbers), "b": chance.choice(numbers), LANE: chance.choice((1, 2, 4))}
    known = [(variable(name, n), lambda values, _, name=name: values[name], n) for name, n in bounds.items()]
    for _ in range(6):
        (x, left, _), (y, right, _), n = known[-1], chance.choice(known), chance.choice(numbers)
        high, low = y.highest(), x.lowest()
        steps = [lambda x, y, n, high, low: x * n + y, lambda x, y, n, high, low: x + n]
        steps += [lambda x, y, n, high, low: y * -1 + high, lambda x, y, n, high, low: x - low]
        steps += [lambda x, y, n, high, low: x // n, lambda x, y, n, high, low: x % n] * 2
        step, sizes = chance.choice(steps), (n, high, low)

        def meaning(values, dims, step=step, left=left, right=right, sizes=sizes):
            return step(left(values, dims), right(values, dims), *value_of(sizes, dims))

        known.append((step(x, y, *sizes), meaning, n))
    return bounds, known


@pytest.mark.parametrize("numbers", [NUMBERS, NUMBERS + FORMULAS], ids=["numbers", "formulas"])
def test_arithmetic_and_bounds(numbers):
    """With formulas, what was simplified at one shape must hold at every other that passes the guards."""
    for seed in range(300):
        chance, guards = random.Random(seed), Guards()
        shapes = [{P.text: chance.randint(1, 5), Q.text: chance.randint(1, 5)} for _ in range(1 + 3 * (P in numbers))]
        guards.values, guards.settled = shapes[0], True
        with guards.active():
            bounds, known = random_indices(chance, numbers)
            facts = [
                (x.rejoined(), x.lowest(), x.highest(), x.within(n), x.first_lane(), x.with_lane(Index(0)))
                for x, _, n in known
            ]
        for dims in shapes:
            if any(value_of(size, dims) < 0 for size, _ in guards.recorded()):
                continue
            values = grid({name: value_of(bound, dims) for name, bound in bounds.items()})
            for (index, meaning, n), (rejoined, low, high, within, first, lane_0) in zip(known, facts, strict=True):
                wanted = meaning(values, dims)
                for form in (index, rejoined):
                    assert (computed(form, values, dims) == wanted).all(), (seed, str(form))
                assert value_of(low, dims) <= wanted.min() and wanted.max() <= value_of(high, dims), seed
                assert not within or wanted.max() < value_of(n, dims), seed
                assert not index.multiple_of(4) or not (wanted % 4).any(), seed
                assert first is None or (computed(first, values, dims) + values[LANE] == wanted).all(), seed
                assert (computed(lane_0, values, dims) == wanted[..., :1]).all(), seed


def regrouped(chance, factors):
    shape = [1]
    for factor in chance.sample(factors, len(factors)):
        shape[-1] *= factor
        shape += [1] * chance.choice((0, 0, 1, 1, 2))
    return shape


def test_reshapes_keep_each_element_in_its_place():
    for seed in range(500):
        chance = random.Random(seed)
        factors = chance.choices((2, 2, 3, 4, 5), k=chance.randint(1, 4))
        old, new = regrouped(chance, factors), regrouped(chance, factors)
        values = grid({f"x{axis}": extent for axis, extent in enumerate(old)})
        position = reshaped(tuple(variable(name, n) for name, n in zip(values, old, strict=True)), old, new)
        flat = np.arange(math.prod(old)).reshape(old)
        np.testing.assert_array_equal([computed(at, values) for at in position], np.unravel_index(flat, new))
        np.testing.assert_array_equal(computed(flatten(position, new), values), flat)


@pytest.mark.parametrize("shape", [(3, 5, 8), (2, 1, 7, 3, 4), (6, 2), (4, 3, 3)])
def test_a_contiguous_vector_is_seen_to_be_one(shape):
    flat = vector("at", math.prod(shape) // 4, 4)
    assert flatten(unflatten(flat, shape), shape).first_lane() == variable("at", math.prod(shape) // 4) * 4
