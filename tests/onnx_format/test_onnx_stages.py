"""Where a model is cut into stages, and what crosses the cuts."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_format.onnx_models import Fixed, check, compare, floats, integers, one_node, oracle, parsed
from onnx_format.stage_driver import run_model, traced

from clinfer.errors import InputError, ModelError
from clinfer.formats import load_model
from clinfer.formats.onnx.coverage import HANDLINGS, operator_coverage

X = floats(3, 4)


def host_nodes(model):
    return [(node.layer.operator, node.drives) for node in load_model(model.SerializeToString()).host_nodes]


def contents_read(model, feeds):
    read = set()
    run_model(model.SerializeToString(), feeds, read=read)
    return read


def test_shape_arithmetic_folds_with_its_host_operators():
    model = parsed("""g (float[N, M] x) => (float[K] y) {
        shape = Shape(x)
        flags = ConstantOfShape<value = int64[1] {1}>(shape)
        places = NonZero(flags)
        count = Shape<start = 1>(places)
        y = Reshape(x, count)
    }""")
    (stage,) = compare(model, {"x": X})
    assert [node.op for node in stage.graph.nodes] == ["input", "reshape"]
    assert not contents_read(model, {"x": X})
    assert not host_nodes(model)


def test_a_shape_that_is_an_input_is_read_and_a_computed_one_ends_the_stage():
    model, feeds = one_node("Reshape", [X, np.array([2, 6])])
    assert (len(compare(model, feeds)), contents_read(model, feeds)) == (1, {"x1"})
    model = parsed("""g (float[3, 4] x, int64[2] half) => (float[A, B] y, float[3, 4] early) {
        early = Relu(x)
        shape = Add(half, half)
        y = Reshape(early, shape)
    }""")
    feeds = {"x": X, "half": np.array([1, 3])}
    first, _ = compare(model, feeds)
    assert (set(first.graph.outputs), first.host_step) == ({"early", "shape"}, None)
    assert contents_read(model, feeds) == {"shape"}


def test_constants_cross_a_cut_as_the_same_constants():
    model = parsed("""g (float[N, 64] x) => (float[A, B] y, int64[2, K] places) {
        turned = Transpose(w)
        places = NonZero(x)
        y = MatMul(x, turned)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(floats(80, 64), "w"))
    compare(model, {"x": floats(2, 64)})
    start = load_model(model.SerializeToString()).start
    first, again = (traced(start, {"x": floats(rows, 64)}) for rows in (2, 5))
    assert (first.graph.outputs, first.host_layer.operator, first.fallback) == ({}, "NonZero", None)
    assert first.rest == again.rest
    assert hash(first.rest) == hash(again.rest)
    assert first.rest.needs == ("x",)


def test_tracing_never_touches_large_weights(monkeypatch):
    model, feeds = one_node("Conv", [floats(1, 32, 5, 5), Fixed(floats(32, 32, 3, 3))])
    loaded = load_model(model.SerializeToString())
    monkeypatch.setattr("clinfer.graph.Constant.array", lambda self: pytest.fail("it read a weight"))
    assert traced(loaded.start, feeds).graph.outputs["y0"].shape == (1, 32, 3, 3)


@pytest.mark.parametrize("sign", [1, -1])
def test_if_on_data_keeps_its_branches_in_graphs(sign):
    model = parsed("""g (float[3, 4] x) => (float[A, B] y) {
        total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value_float = 0.0>()
        positive = Greater(total, zero)
        t = Abs(x)
        chosen = If(positive) <
            then_branch = a () => (float[A, B] r) { u = Transpose(t)  r = Neg(u) },
            else_branch = b () => (float[A, B] r) { u = NonZero(t)  r = Cast<to = 1>(u) }>
        y = Add(chosen, total)
    }""")
    assert len(compare(model, {"x": np.abs(X) * sign})) == (2 if sign > 0 else 3)
    assert sorted(host_nodes(model)) == [("If", True), ("NonZero", True)]


def test_if_on_a_shape_is_inlined():
    model = parsed("""g (float[N, 4] x) => (float[N, 4] y) <int64 twelve = {12}> {
        size = Size(x)
        usual = Equal(size, twelve)
        y = If(usual) <then_branch = a () => (float[N, 4] r) { r = Neg(x) },
                       else_branch = b () => (float[N, 4] r) { r = Identity(x) }>
    }""")
    assert [len(compare(model, {"x": x})) for x in (X, X[:2])] == [1, 1]
    assert not host_nodes(model)


@pytest.mark.parametrize("count", [1, 3, 50])
def test_nested_loops_see_outer_values(count):
    model = parsed("""g (float[3, 4] x, int64 count) => (float[3, 4] y, float[K, 3, 4] trail)
        <bool yes = {1}, int64 two = {2}, float limit = {90.0}> {
        step = Abs(x)
        gain = Cast<to = 1>(two)
        y, trail = Loop(count, yes, x) <body = outer (int64 i, bool c, float[3, 4] v)
                => (bool going, float[3, 4] next, float[3, 4] seen) {
            next = Loop(two, "", v) <body = inner (int64 i, bool c, float[3, 4] v) => (bool d, float[3, 4] w) {
                d = Identity(c)
                w = Add(v, step)
            }>
            seen = Mul(next, gain)
            peak = ReduceMax<keepdims = 0>(seen)
            going = Less(peak, limit)
        }>
    }""")
    assert not any(stage.host_step for stage in compare(model, {"x": X, "count": np.array(count)}))
    assert not host_nodes(model)


def test_scan_axes_and_directions():
    model = parsed("""g (float[3] start, float[3, 4] x) => (float[3] total, float[3, 4] sums) {
        total, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[3] s, float[3] item) => (float[3] t, float[3] u) { t = Add(s, item)  u = Neg(t) }>
    }""")
    compare(model, {"start": floats(3), "x": X})


def test_sequences_of_known_length_stay_in_the_graph_even_across_a_cut():
    model = parsed("""g (float[3, 4] x) => (float[A, B] y, int64[2, K] places, seq(float[3]) fewer) <int64 one = {1}> {
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)
        places = NonZero(x)
        second = SequenceAt(columns, one)
        fewer = SequenceErase(columns)
        more = SequenceInsert(fewer, second, one)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(more)
    }""")
    assert [stage.host_layer.operator for stage in compare(model, {"x": X}) if stage.host_layer] == ["NonZero"]


def test_a_loop_fills_a_sequence():
    model = parsed("""g (float[3, 4] x, int64 count) => (float[A, 4] y) <bool yes = {1}> {
        none = SequenceEmpty()
        rows = Loop(count, yes, none) <body = b (int64 i, bool c, seq(float[4]) s) => (bool d, seq(float[4]) t) {
            d = Identity(c)
            row = Gather(x, i)
            t = SequenceInsert(s, row)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(rows)
    }""")
    assert not any(stage.fallback for stage in compare(model, {"x": X, "count": np.array(3)}))


def test_local_functions_nest_and_pass_attributes_on():
    model = parsed("""g (float[3, 4] x) => (float[3, 4] y) {
        t = local.Twice<slope = 0.5>(x)
        y = local.Twice<slope = 0.1>(t)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice<slope>(x) => (y) { t = local.Leaky<alpha: float = @slope>(x)  y = local.Leaky(t) }
    <domain: "local", opset_import: ["": 21]>
    Leaky<alpha: float = 0.3>(x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }""")
    (y,) = run_model(model.SerializeToString(), {"x": X})
    np.testing.assert_allclose(y, np.where(X < 0, X * 0.5 * 0.3 * 0.1 * 0.3, X), rtol=1e-6)


def test_fallbacks_are_told_from_driving():
    model, feeds = one_node("Det", [floats(3, 3)])
    assert host_nodes(model) == [("Det", False)]
    assert compare(model, feeds)[0].fallback
    model, feeds = one_node("Cast", [X], to=TensorProto.BFLOAT16)
    assert not host_nodes(model)
    assert "bfloat16" in traced(load_model(model.SerializeToString()).start, feeds).fallback


def test_weights_of_narrow_types_fold():
    int4, bfloat16 = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.BFLOAT16))
    weights, zeros = Fixed(integers(-8, 8, 65, 64, dtype=int4)), Fixed(integers(-2, 2, 65, 4, dtype=int4))
    check("DequantizeLinear", weights, Fixed(floats(65, 4)), zeros, block_size=16)
    check("Cast", Fixed(floats(65, 64), bfloat16), to=TensorProto.FLOAT)


def test_an_initializer_that_is_an_input_may_be_replaced():
    model = parsed(
        "g (float[2] x, float[2] w = {1, 2}) => (float[2] y, int64[1, K] p) { p = NonZero(x)  y = Add(x, w) }"
    )
    loaded = load_model(model.SerializeToString())
    assert [[info.name for info in infos] for infos in (loaded.inputs, loaded.optional_inputs)] == [["x"], ["w"]]
    compare(model, {"x": floats(2)})
    compare(model, {"x": floats(2), "w": floats(2, seed=1)})


def test_errors_name_the_layer():
    for operator, inputs, options, complaint in [
        ("MatMul", [X, X], {}, "cannot multiply"),
        ("Concat", [X, X], {}, "'axis' is missing"),
        ("Relu", [X, X], {}, "takes at most 1"),
        ("Relu", [X], {"outputs": 2}, "more than one output"),
        ("Resize", [X, None, Fixed([1, 2], "f")], {"mode": "lanczos"}, "not one of"),
        ("ConstantOfShape", [Fixed([2**40, 2**40])], {}, "above the limit"),
        ("Compress", [X, np.ones(20, bool)], {}, "do not fit together"),
    ]:
        model, feeds = one_node(operator, inputs, **options)
        with pytest.raises(ModelError, match=f"{operator} 'node': .*{complaint}"):
            run_model(model.SerializeToString(), feeds)
    model, feeds = one_node("Gather", [X, np.array([1, 3])])
    with pytest.raises(InputError, match="out of range"):
        run_model(model.SerializeToString(), feeds)


def test_coverage_says_how_each_operator_runs():
    coverage = dict(operator_coverage())
    names = ["Conv", "com.microsoft.QGemm", "NegativeLogLikelihoodLoss", "Loop", "Unique", "Det", "MaxRoiPool"]
    handlings = ["device", "device", "function", "control", "driven", "host", "unsupported"]
    assert [coverage[name] for name in names] == handlings
    assert set(coverage.values()) == set(HANDLINGS)


def test_zip_map_gives_a_dict_for_each_row():
    model, feeds = one_node("ai.onnx.ml.ZipMap", [floats(3, 2)], classlabels_strings=["cat", "dog"])
    assert run_model(model.SerializeToString(), feeds) == oracle(model, feeds)
