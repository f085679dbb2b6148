"""The CPU family's own exp, tanh and erf, against float64. docs/performance.md states these bounds."""

import math

import numpy as np
import pytest
from core.harness import Configuration, Fixture, GraphBuilder

LARGEST, SMALLEST = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
EDGES = np.array([0, SMALLEST, 3.6, 7.9, 87.33, 88.72, 88.73, 103.97, 104, 1e10, LARGEST, np.inf, np.nan], np.float32)
FUNCTIONS = {
    "exp": (np.exp, 2),
    "tanh": (np.tanh, 6),
    "erf": (np.vectorize(math.erf), 8),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
}


def arguments():
    """Every 2,039th float, more of those where the functions bend, and the edges."""
    spread = np.arange(0, 2**32, 2039, dtype=np.uint64).astype(np.uint32).view(np.float32)
    bending = np.random.default_rng(0).uniform(-9, 9, 500_000).astype(np.float32)
    return np.concatenate([spread, bending, EDGES, -EDGES])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_in_units_of_the_last_place(context_on, name):
    (function, bound), x, builder = FUNCTIONS[name], arguments(), GraphBuilder()
    got = Fixture(context_on("cpu"), Configuration("cpu")).run(
        builder.graph(builder.apply(name, builder.feed(x))), builder.feeds
    )[0]["y0"]
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        # A sigmoid that would be subnormal may be zero.
        unit = np.maximum(np.spacing(np.abs(rounded)), np.finfo(np.float32).tiny * (name == "sigmoid"))
        errors = (np.abs(got - exact) / unit)[finite]
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(got[np.isinf(x)], rounded[np.isinf(x)])
    assert errors.max() <= bound
    assert name == "exp" or np.abs(got[finite]).max() <= 1
