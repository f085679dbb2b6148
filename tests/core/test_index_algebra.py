"""Index expressions against brute force: whatever they are simplified to must mean the same for every value."""

import math
import random

import numpy as np
import pytest

from clinfer.kernels.index import LANE, Index, flatten, reshaped, unflatten, variable, vector
from clinfer.kernels.sizes import PLACEHOLDER, Varying, present


def grid(bounds):
    return dict(zip(bounds, np.indices(tuple(bounds.values())), strict=True))


def computed(index, values):
    """What the text gives in C, whose division differs from Python's for negative numbers."""
    for atom in index.terms:
        assert atom.inner is None or computed(atom.inner, values).min() >= 0, atom
    text = PLACEHOLDER.sub(lambda found: found[1].partition(",")[0], str(index))
    return eval(text.replace("/", "//"), dict(values)) + 0 * next(iter(values.values()))


@pytest.mark.parametrize("varying", [False, True])
def test_arithmetic_and_bounds(varying):
    for seed in range(300):
        chance = random.Random(seed)

        def number(chance=chance):
            now, before = chance.choices((1, 2, 3, 4, 6, 8, 12), k=2)
            return Varying((now, before)) if varying and now != before and chance.random() < 0.4 else now

        bounds = {name: number() for name in ("a", "b", LANE)}
        values = grid({name: present(bound) for name, bound in bounds.items()})
        known = [(variable(name, bound), values[name]) for name, bound in bounds.items()]
        for _ in range(6):
            (x, left), (y, right), n = known[-1], chance.choice(known), number()
            steps = [(x * n + y, left * present(n) + right), (x + n, left + present(n))]
            steps += [(y * -1 + int(right.max()), right.max() - right), (x - int(left.min()), left - left.min())]
            steps += [(x // n, left // present(n)), (x % n, left % present(n))] * 2
            index, wanted = chance.choice(steps)
            known.append((index, wanted))
            for form in (index, index.rejoined()):
                assert (computed(form, values) == wanted).all(), (seed, str(form))
            assert present(index.lowest()) <= wanted.min() and wanted.max() <= present(index.highest()), seed
            assert not index.within(n) or wanted.max() < present(n), seed
            assert not index.multiple_of(4) or not (wanted % 4).any(), seed
            if (first := index.first_lane()) is not None:
                assert (computed(first, values) + values[LANE] == wanted).all(), seed
            assert (computed(index.with_lane(Index(0)), values) == wanted[..., :1]).all(), seed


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
