"""Devices without 64-bit integers, such as the Raspberry Pi's GPU. Here a device that has them is said not to."""

import itertools
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from core.harness import TARGETS, Configuration, Fixture, GraphBuilder, compiler_for
from core.onnx_builder import OnnxBuilder, oracle
from core.test_elementwise import awkward
from models import MODELS
from onnx import TensorProto, helper

import clinfer
from clinfer.compiler.passes.split_longs import is_long, split_longs
from clinfer.diagnosis.cases import CASES
from clinfer.graph import evaluate
from clinfer.opencl import Context

LONG = re.compile(r"\b(convert_|as_)?u?long\d*\b|\b(0x[0-9a-f]+|\d+)u?l\b|LONG_M", re.IGNORECASE)
UNARY = ["neg", "abs", "sign", "not"]
BINARY = "add sub mul max min and or xor shift_left shift_right equal less less_equal".split()  # noqa: SIM905
DIVIDING = ["div", "floor_div", "mod", "fmod"]


def longs_in(source):
    return LONG.findall(re.sub("//.*", "", source))


@pytest.fixture
def short(context, monkeypatch):
    """A context whose compiler, like the Pi's, takes no source with a 64-bit integer."""
    programs = Context.programs

    def checked(self, sources, *options, **named):
        assert not any(map(longs_in, sources))
        return programs(self, sources, *options, **named)

    monkeypatch.setattr(Context, "programs", checked)
    # NVIDIA's quirks count on what all its GPUs have.
    quirks = not context.device.compute_capability
    with Context(replace(context.device, longs=False), cache=None, quirks=quirks) as opened:
        yield opened


def numbers(b, dtype, count=40):
    """The edges of both words, and numbers of every length."""
    edges = [side * 2**bit + step for bit in (16, 31, 32, 48) for step in (-1, 0, 1) for side in (1, -1)]
    drawn = b.random.integers(-(2**63), 2**63, count) >> b.random.integers(0, 64, count)
    return np.concatenate(
        [awkward(dtype), np.array(edges).astype(dtype), drawn.astype(dtype), [33, 63]], dtype=dtype, casting="unsafe"
    )


def arithmetic(b, dtype):
    left, right = np.array(list(itertools.product(numbers(b, dtype), repeat=2)), dtype).T
    x, y = b.feed(left), b.feed(right)
    divisors = b.constant(b.random.choice([1, 2, 7, 1000, 65535, 65536], x.size), dtype)
    outputs = {op: b.apply(op, x) for op in UNARY} | {op: b.apply(op, x, y) for op in BINARY}
    return outputs | {op: b.apply(op, x, divisors) for op in DIVIDING}


def casts(b, dtype):
    halfway = [(2**24 + odd << shift) + step for odd in (1, 3) for shift in (1, 8, 23, 24, 38) for step in (-1, 0, 1)]
    x = b.feed(np.concatenate([numbers(b, dtype, 4000), np.array(halfway, dtype)]))
    outputs = {name: b.cast(x, name) for name in ("?", "i1", "u2", "i4", "u4", "f4", "i8" if dtype == "u8" else "u8")}
    for name in ("?", "i1", "u1", "i4", "u4"):
        outputs[f"from {name}"] = b.cast(b.feed(awkward(np.dtype(name))), dtype)
    sizes = b.random.uniform(-(dtype.kind == "i"), 1, 999) * 2.0 ** b.random.integers(0, 63, 999)
    return outputs | {"from f4": b.cast(b.feed(sizes, "f4"), dtype)}


def lines(b, dtype):
    x = b.feed(b.random.choice(numbers(b, dtype), (5, 300)))
    outputs = {f"{name} {axis}": b.reduce(x, name, [axis]) for name in ("sum", "max", "min") for axis in (0, 1)}
    most_terms = b.feed(np.full(2**16, 2**32 - 1), dtype)
    return outputs | {"scan": b.scan(x, "sum", 1), "most terms": b.reduce(most_terms, "sum", [0])}


def moves(b, dtype):
    x, places = (
        b.feed(b.random.choice(numbers(b, dtype), (6, 8))),
        b.integers(-6 * (dtype.kind == "i"), 6, 1, 8, dtype=dtype),
    )
    padded = b.pad(b.concat([b.transpose(x, (1, 0)), b.reshape(x, (8, 6))], 1), [(1, 0), (0, 2)], 2**40 + 3)
    table = b.constant(b.random.choice(numbers(b, dtype), (6, 3)))
    picked = [b.gather(table, places, 0), b.gather(b.floats(6, 4), places, 0), b.gather_elements(x, places, 0)]
    return [padded, *picked, b.scatter(x, places, b.slice_axis(x, 0, 2, 3), 0), b.reshape(x, (48,))]


def positions(b, dtype):
    """What comes from an int32 needs no host, even for a sort or a large divisor."""
    order, x = b.argsort(b.floats(3, 40), 1, 7, True), b.cast(b.feed(awkward(np.dtype("i4"))), np.int64)
    results = [order, b.cast(b.add(order, 2**32 - 3), dtype), b.argsort(x, 0, 9, False), b.reduce(x, "min", [0])]
    return [*results, b.scan(x, "max", 0), *(b.apply(op, x, -100_000) for op in DIVIDING)]


KINDS = [arithmetic, casts, lines, moves, positions]


def assert_equal(got, wanted):
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("case", KINDS)
def test_words_give_what_numpy_does(case, dtype):
    b = GraphBuilder()
    graph = b.graph(case(b, np.dtype(dtype)))
    split = split_longs(graph)
    assert {x.op for x in split.nodes if any(map(is_long, (x, *x.inputs))) and x.inputs} <= {
        "word",
        "joined",
        "reshape",
    }
    assert_equal(evaluate(split, b.feeds), evaluate(graph, b.feeds))


@pytest.mark.parametrize("case", [arithmetic, *(pytest.param(x, marks=pytest.mark.slow) for x in KINDS[1:])])
def test_kernels_give_what_numpy_does(short, case):
    b, fixture = GraphBuilder(), Fixture(short, Configuration("mobile", "fused", "fp16" if case is casts else "fp32"))
    graph = b.graph(case(b, np.dtype("int64")))
    got, compilation = fixture.run(graph, b.feeds)
    fixture.engine.release()
    assert not compilation.refused
    assert_equal(got, evaluate(graph, b.feeds))


def test_a_fixed_point_product(short):
    b, fixture = GraphBuilder(), Fixture(short, Configuration("mobile"))
    values = np.concatenate([awkward(np.dtype("i4")), b.random.integers(-(2**31), 2**31, 31)])
    x, y = b.feed(np.repeat(values, values.size), "i4"), b.feed(np.tile(values, values.size), "i4")
    graph = b.graph(b.apply("mul_high_rounded", x, y))
    assert_equal(fixture.run(graph, b.feeds)[0], evaluate(graph, b.feeds))
    fixture.engine.release()


@pytest.mark.parametrize("target", TARGETS[1:], ids=lambda each: each.family)
def test_no_template_needs_them(target):
    compiler = compiler_for(replace(target, longs=False))
    for name, case in CASES.items():
        b = GraphBuilder()
        for each in compiler.schedule(compiler.partition(b.graph(case(b))).each_kernel()):
            assert not longs_in(each.code.source), name


def test_an_index_beyond_32_bits_is_out_of_range(short):
    b = OnnxBuilder()
    model = b.model(b.node("Gather", b.normal(9, 4), b.feed([1, -2], name="ids")))
    with clinfer.Session(model, short) as session:
        assert_equal(session.run(b.feeds), oracle(model)(b.feeds))
        for index in (2**32 + 1, -(2**32) - 2, 2**32 - 2):
            with pytest.raises(clinfer.InputError, match="out of range"):
                session.run({"ids": np.array([1, index])})


def test_the_rest_runs_on_the_host_or_is_refused(short, caplog):
    b = OnnxBuilder()
    x, y = (b.feed(b.random.integers(1, 2**40, (3, 3))) for _ in range(2))
    model = b.model(b.node("Div", b.node("MatMul", x, y), y))
    with clinfer.Session(model, short) as session:
        assert_equal(session.run(b.feeds), oracle(model)(b.feeds))
    assert "the device has no 64-bit integers" in caplog.text
    with pytest.raises(clinfer.UnsupportedError, match="no 64-bit integers"):
        clinfer.Session(model, short, backends=["fused"]).run(b.feeds)
    with pytest.raises(clinfer.OptionError, match="needs 64-bit integers"):
        clinfer.Session(model, short, family="cpu")


@pytest.mark.slow
def test_a_growing_state(short):
    b = OnnxBuilder()
    new = b.node("Add", b.feed([[2**35]], name="token"), b.node("Shape", b.feed([[0]], (1, "past"), "past"), start=1))
    model = b.model(b.node("Concat", "past", new, axis=1, name="present"), b.node("Neg", "present", name="y"))
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).SerializeToString()
    with clinfer.Session(model, short, backends=["fused"], state={"past": "present"}) as session:
        results = [session.run({"token": b.feeds["token"]})["y"] for _ in range(4)]
    np.testing.assert_array_equal(results[-1], [-(2**35) - np.arange(4)])


@pytest.mark.slow
def test_a_loop(short):
    def described(*names):
        kinds = {"c": TensorProto.BOOL}
        return [helper.make_tensor_value_info(x, kinds.get(x[0], TensorProto.INT64), ()) for x in names]

    steps = [("Mul", ["x", "x"], ["square"]), ("Add", ["square", "i"], ["y"]), ("Identity", ["c"], ["c2"])]
    nodes = [helper.make_node(*each) for each in (*steps, ("Neg", ["y"], ["row"]))]
    body, b = helper.make_graph(nodes, "body", described("i", "c", "x"), described("c2", "y", "row")), OnnxBuilder()
    model = b.model(*b.node("Loop", np.int64(5), np.True_, b.feed(np.int64(3)), body=body, outputs=2))
    with clinfer.Session(model, short, backends=["fused"]) as session:
        assert_equal(session.run(b.feeds), oracle(model)(b.feeds))


@pytest.mark.slow
def test_token_ids(short):
    path, feeds = MODELS["minilm"].path(), MODELS["minilm"].feeds(2, length=20)
    with clinfer.Session(path, short, backends=["fused"], family="mobile") as session:
        got = session.run(feeds)["last_hidden_state"]
    np.testing.assert_allclose(got, oracle(str(path))(feeds)["last_hidden_state"], atol=1e-4)


@pytest.mark.shared
def test_requantization(short):
    path, feeds = MODELS["kws-int8"].path(), MODELS["kws-int8"].feeds()
    reference = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    reference.allocate_tensors()
    reference.set_tensor(reference.get_input_details()[0]["index"], *feeds.values())
    reference.invoke()
    with clinfer.Session(path, short, backends=["fused"], family="mobile") as session:
        (got,) = session.run(feeds).values()
    np.testing.assert_array_equal(got, reference.get_tensor(reference.get_output_details()[0]["index"]))
