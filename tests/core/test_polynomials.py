"""The CPU family's own elementary functions, against float64. docs/performance.md states these bounds."""

import math

import numpy as np
import pytest
from core.harness import Configuration, Fixture, GraphBuilder

LARGEST, SMALLEST = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
EDGES = np.array([0, SMALLEST, 3.6, 7.9, 87.33, 88.72, 88.73, 103.97, 104, 1e10, LARGEST, np.inf, np.nan], np.float32)
FUNCTIONS = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 2),
    "log": (np.log, 2),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "atan": (np.arctan, 2),
    "asin": (np.arcsin, 3),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "acos": (np.arccos, 2),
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
    by_the_driver = (np.abs(x[finite]) > 1e6) & (name in ("sin", "cos"))
    assert errors[~by_the_driver].max() <= bound
    assert errors[by_the_driver].max(initial=0) <= 4  # OpenCL's bound
    assert name not in ("tanh", "erf", "sigmoid", "sin", "cos") or np.abs(got[finite]).max() <= 1


def powers(context, a, b):
    """The device's, and those of float64."""
    builder, (a, b) = GraphBuilder(), (np.asarray(each, np.float32).ravel() for each in np.broadcast_arrays(a, b))
    graph = builder.graph(builder.apply("pow", builder.feed(a), builder.feed(b)))
    with np.errstate(all="ignore"):
        exact = np.power(a.astype(np.float64), b.astype(np.float64))
    return Fixture(context, Configuration("cpu")).run(graph, builder.feeds)[0]["y0"], exact


def test_powers_are_within_a_unit_over_the_whole_range(context_on):
    random = np.random.default_rng(0)
    a = np.concatenate([np.exp2(random.uniform(-149, 127, 30_000)), random.uniform(0.6, 1.5, 30_003)]).astype("f4")
    got, exact = powers(context_on("cpu"), a, random.uniform(-150, 127, a.size) / np.log2(a))
    assert (np.abs(got - exact) / np.spacing(exact.astype(np.float32))).max() <= 1


def test_whole_powers_are_exact_and_the_edges_are_those_of_c(context_on):
    edges = np.array([0, SMALLEST, 1, 2, 3, 4, 2**24 - 1, 2**24, LARGEST, np.inf, np.nan, 0.5, 5, 7, 9, 10])
    edges = np.concatenate([edges, -edges])
    got, exact = powers(context_on("cpu"), edges[:, None], edges)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    np.testing.assert_allclose(got, rounded, 2e-7)
    np.testing.assert_array_equal(got[rounded == exact], rounded[rounded == exact])
    np.testing.assert_array_equal(np.signbit(got[got == got]), np.signbit(rounded[got == got]))


def test_remainders_are_exact(context_on):
    random, builder = np.random.default_rng(0), GraphBuilder()
    b = (np.exp2(random.uniform(-149, 100, 40_000)) * random.choice([-1, 1], 40_000)).astype("f4")
    quotients = np.sort(np.exp2(random.uniform(-3, 27, b.size)))
    a = (b * np.where(random.random(b.size) < 0.5, np.rint(quotients), -quotients)).astype("f4")
    edges = np.concatenate([EDGES, -EDGES])
    a, b = np.append(a, np.repeat(edges, edges.size)), np.append(b, np.tile(edges, edges.size))
    graph = builder.graph(builder.apply("fmod", builder.feed(a), builder.feed(b)))
    got = Fixture(context_on("cpu"), Configuration("cpu")).run(graph, builder.feeds)[0]["y0"]
    with np.errstate(all="ignore"):
        wanted = np.fmod(a, b)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == got]), np.signbit(wanted[got == got]))
