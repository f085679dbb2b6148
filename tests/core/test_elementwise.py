"""Every elementwise operator on every type that it takes, many to a kernel, at the values where they go wrong."""

import itertools
import math
import re

import numpy as np
from core.harness import SINGLE, GraphBuilder, matrix

from clinfer.errors import ModelError
from clinfer.graph import evaluate
from clinfer.graph.operators import OPERATORS, Kind

TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905
BINARY = {"add", "sub", "mul", "div", "floor_div", "mod", "fmod", "pow", "max", "min", "atan2", "and", "or", "xor"}
BINARY |= {"shift_left", "shift_right", "equal", "less", "less_equal"}
APART = {"where", "clear", "cast", "bitcast", "quantize", "mul_high_rounded", "shift_right_rounded", "word", "joined"}
APART |= {"mul_high_up", "mul_high_away"}
FUSED = [configuration._replace(backend="fused") for configuration in SINGLE]


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True] * 4)
    if dtype.kind == "f":
        values = [0, 0.25, -0.25, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 0.875, 9.25, np.inf, -np.inf, np.nan]
        return np.array(values, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, high - 1, high, -1, -2, -7, low + 1, low]
    return np.array([value for value in values if value >= low], dtype)


def in_one_kernel(b, anchor):
    """The tensor behind a stored node, which all that is computed from it then joins."""
    return b.reshape(b.apply("max", flat := b.reshape(anchor, (-1,)), flat), anchor.shape)


def compare(fixture, b, outputs, tolerance=4e-6):
    graph = b.graph(outputs)
    got, _ = fixture.run(graph, b.feeds)
    for name, wanted in evaluate(graph, b.feeds).items():
        assert got[name].dtype == wanted.dtype
        if wanted.dtype.kind == "f":
            within = {2: 2e-3, 4: tolerance, 8: 1e-13}[wanted.dtype.itemsize]
            np.testing.assert_allclose(got[name], wanted, rtol=within, atol=1e-37, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], wanted, err_msg=name)


@matrix({name: np.dtype(name) for name in TYPES}, FUSED, quick=1, slow=2)
def test_every_operator(fixture, case):
    b = GraphBuilder()
    left, right = np.array(list(itertools.product(awkward(case), repeat=2)), case).T
    x, y = in_one_kernel(b, b.feed(left)), b.feed(right)
    outputs = {"anchor": x, "where": b.where(b.apply("less", x, y), x, y)}
    outputs["clear"] = b.node("clear", [b.apply("less", x, y), x])
    for name, operator in OPERATORS.items():
        if operator.kind is Kind.ELEMENTWISE and name not in APART:
            try:
                outputs[name] = b.apply(name, x, y) if name in BINARY else b.apply(name, x)
            except ModelError:
                assert case != np.float32 or name in ("not", "and", "or", "xor", "shift_left", "shift_right")
    compare(fixture, b, outputs)


@matrix({name: np.dtype(name) for name in ("bool", "int8", "uint32", "int64", "float16", "float32")}, FUSED, slow=0)
def test_casts(fixture, case):
    b = GraphBuilder()
    # A float out of an integer's range has no defined result.
    values = (
        np.array([0, 0.4, 0.5, 1, 1.5, 2.5, 99.9, 127] * 5, case) if case.kind == "f" else np.tile(awkward(case), 3)
    )
    x = in_one_kernel(b, b.feed(values))
    outputs = {name: b.cast(x, name) for name in TYPES}
    if case.kind == "f":
        outputs["negative"] = b.cast(b.apply("neg", x), "int16")
    if case.itemsize >= 4:
        outputs["bits"] = b.node("bitcast", [x], dtype=np.dtype(f"{'u' if case.kind == 'i' else 'i'}{case.itemsize}"))
    compare(fixture, b, outputs)


@matrix({"int32": None}, FUSED, quick=2)
def test_fixed_point_steps(fixture, case):
    b = GraphBuilder()
    values = np.concatenate([awkward(np.dtype("i4")), b.random.integers(-(2**31), 2**31, 30)])
    x = in_one_kernel(b, b.feed(np.repeat(values, values.size), "i4"))
    product = b.apply("mul_high_rounded", x, b.feed(np.tile(values, values.size), "i4"))
    others = b.feed(np.tile(values, values.size), "i4")
    high_words = [b.apply(name, x, others) for name in ("mul_high_up", "mul_high_away") if fixture.target.cpu]
    compare(fixture, b, [x, product, b.apply("shift_right_rounded", x, b.integers(0, 32, x.size)), *high_words])


@matrix({"float32": None}, FUSED, quick=2)
def test_smooth_functions_are_accurate_everywhere(fixture, case):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 2000), np.linspace(0, 12, 6000), np.linspace(80, 110, 999)])
    values = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype("f4")
    b = GraphBuilder()
    x = in_one_kernel(b, b.feed(values))
    exact = {"exp": np.exp, "tanh": np.tanh, "erf": np.vectorize(math.erf), "sigmoid": lambda v: 1 / (1 + np.exp(-v))}
    got, _ = fixture.run(b.graph({"anchor": x, **{name: b.apply(name, x) for name in exact}}), b.feeds)
    for name, function in exact.items():
        with np.errstate(over="ignore", invalid="ignore"):
            wanted = function(values.astype("f8")).astype("f4")
        np.testing.assert_allclose(got[name], wanted, rtol=2e-6, atol=2e-38, err_msg=name)
        assert name == "exp" or np.nanmax(np.abs(got[name])) <= 1, name


@matrix({"float32": None}, FUSED, quick=2)
def test_rounding_is_exact(fixture, case):
    edges = np.array([0, 1e-30, 0.5, 1, 1.5, 2.5, 2**22 + 0.5, 2**23 - 0.5, 2**23, 2**23 + 1, 2**24, 3e38], "f4")
    sizes = np.concatenate([np.nextafter(edges[1:], 0), edges, np.nextafter(edges[1:], np.inf), [np.inf]], dtype="f4")
    b = GraphBuilder()
    x = in_one_kernel(b, b.feed(values := np.concatenate([sizes, -sizes])))
    wide = values.astype("f8")
    exact = {"round": np.rint(wide), "floor": np.floor(wide), "ceil": np.ceil(wide)}
    exact["round_away"] = np.copysign(np.floor(np.abs(wide) + 0.5), wide)
    got, _ = fixture.run(b.graph({"anchor": x, **{name: b.apply(name, x) for name in exact}}), b.feeds)
    for name, wanted in exact.items():
        assert got[name].tobytes() == wanted.astype("f4").tobytes(), name


@matrix({"int8": (np.dtype("i1"), -128, 127), "uint8": (np.dtype("u1"), 0, 255)}, FUSED, quick=1)
def test_quantizing_is_exact(fixture, case):
    dtype, least, most = case
    b = GraphBuilder()
    x = in_one_kernel(b, b.feed(np.append(np.arange(-1200, 1200) / 4, [-np.inf, -3e38, 3e9, np.inf]), "f4"))
    bounds = itertools.product((least, least + 3, least + 130, most), ((least, most), (least + 3, most - 40)))
    outputs = [b.node("quantize", [x], dtype=dtype, zero=zero, low=low, high=high) for zero, (low, high) in bounds]
    compare(fixture, b, [x, *outputs])


@matrix({"float32": None}, FUSED)
def test_literals(fixture, case):
    b = GraphBuilder()
    x = in_one_kernel(b, b.feed(awkward(np.dtype("f4"))))
    numbers = (0.1, -3, 1e-30, 3.4028235e38, np.inf, -np.inf, np.nan)
    outputs = [x, *(b.apply(op, x, number) for op in ("sub", "max", "min") for number in numbers)]
    outputs += [b.apply("pow", x, exponent) for exponent in (0, 1, 2, 3, 4, -1)]
    outputs += [b.div(x, number) for number in (2, 3, 0, -0.0)]
    wide = b.cast(b.apply("less", x, 1), "i8")
    compare(fixture, b, [*outputs, b.add(wide, -(2**63)), b.mul(wide, 2**63 - 1), b.mul(b.cast(wide, "u8"), 2**64 - 1)])


@matrix({"float32": None}, [each for each in FUSED if each.family == "mobile"])
def test_sines_without_a_fused_multiply_add(fixture, case):
    fixture.limit(fused_multiply_add=False, library_sines=False)
    b = GraphBuilder()
    near_zeros = np.append(np.arange(1, 5000) * np.pi / 2, 16367173 * 2.0**72)  # The last is the nearest of all floats.
    sizes = np.concatenate([np.geomspace(1e-30, 3.4e38, 20000), np.linspace(0, 12, 6000), near_zeros, [np.inf, np.nan]])
    x = in_one_kernel(b, b.feed(values := np.concatenate([sizes, -sizes]).astype("f4")))
    exact = {"sin": np.sin, "cos": np.cos, "tan": np.tan}
    got, compilation = fixture.run(b.graph({"anchor": x, **{name: b.apply(name, x) for name in exact}}), b.feeds)
    assert not any(re.search(r"\b(sin|cos|tan|fma)\(", each.code.source) for each in compilation.scheduled.values())
    for name, function in exact.items():
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(got[name], function(values.astype("f8")), rtol=5e-7, err_msg=name)
