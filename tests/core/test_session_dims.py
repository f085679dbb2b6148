"""`dims=` and `prepare()`."""

import pickle

import numpy as np
import onnx.parser
import pytest
from core.onnx_builder import OnnxBuilder, oracle
from onnx import numpy_helper
from tflite_format.oracle import litert
from tflite_format.writer import ModelWriter, options

from clinfer import ClosedError, InputError, OptionError, Session
from clinfer.opencl import Context, ProgramCache
from clinfer.session import internals

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((8, 8), np.float32)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def parsed(text, **stored):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items())
    return model.SerializeToString()


DENSE = parsed("dense (float[batch, length, 8] x) => (float[batch, length, 8] y) { y = MatMul(x, w) }", w=WEIGHTS)


def work_done(session):
    return internals(session)[1].compiled, session.context.builds


def assert_right(session, cases, wanted):
    for feeds in cases:
        for got, expected in zip(session.run(feeds).values(), wanted(feeds), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


def assert_prepared(session, cases, wanted):
    """Gives the count of executables."""
    session.prepare()
    before = work_done(session)
    assert_right(session, [cases[at] for at in RANDOM.permutation(len(cases))], wanted)
    session.prepare()
    assert work_done(session) == before
    return before[0]


def by_oracle(model):
    run = oracle(model)
    return lambda feeds: list(run(feeds).values())


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"width": 3}, "no free dimension 'width'; it has 'batch', 'length'"),
        ([("batch", 1)], "dims is a dict"),
        *(({"batch": each}, "'batch' a whole number") for each in (-1, 1.5, True, "2", None, (3, 2), (1, 2, 3))),
    ],
)
def test_bad_dims_are_refused(dims, message):
    with pytest.raises(OptionError, match=message):
        Session(DENSE, backends=["reference"], dims=dims)


def test_a_shape_outside_is_refused_with_the_range_also_after_pickling():
    original = Session(DENSE, backends=["reference"], dims={"batch": np.int64(2), "length": [3, 9]})
    for session in (original, pickle.loads(pickle.dumps(original))):
        assert [each.shape for each in session.inputs + session.outputs] == [(2, "length", 8)] * 2
        session.prepare()
        assert_right(session, [{"x": floats(2, length, 8)} for length in (3, 9)], by_oracle(DENSE))
        for run in (session.run, session.profile, lambda feeds, stream=session.stream: list(stream([feeds]))):
            for shape, message in [((1, 3), "1 for the dimension 'batch'.* only 2"), ((2, 10), "from 3 to 9")]:
                with pytest.raises(InputError, match=message):
                    run({"x": floats(*shape, 8)})
    original.close()
    with pytest.raises(ClosedError):
        original.prepare()


@pytest.mark.parametrize("family", [None, pytest.param("desktop", marks=slow)])
def test_nothing_is_built_after_prepare_and_no_program_after_a_restart(tmp_path, family):
    cases = [{"x": floats(batch, length, 8)} for batch in (1, 2, 7) for length in (1, 2, 7, 48, 49, 55, 384, 385, 500)]
    settings = {"family": family, "dims": {"batch": (1, 8), "length": (1, 500)}}
    with Context("cpu", cache=ProgramCache(tmp_path)) as context, Session(DENSE, context, **settings) as session:
        assert assert_prepared(session, cases, by_oracle(DENSE)) <= 4
        assert context.builds
    with Context("cpu", cache=ProgramCache(tmp_path)) as context, Session(DENSE, context, **settings) as session:
        assert_right(session, cases[::-1], by_oracle(DENSE))
        assert context.builds == 0


def test_pinned_dimensions_take_one_executable(context):
    with Session(DENSE, context, dims={"batch": 2, "length": 5}) as session:
        assert assert_prepared(session, [{"x": floats(2, 5, 8)}], by_oracle(DENSE)) == 1


@slow
def test_a_dimension_without_a_range_is_prepared_too(context):
    with Session(DENSE, context) as session:
        cases = [{"x": floats(*shape, 8)} for shape in [(1, 1), (3, 3), (1, 300), (128, 1024)]]
        assert_prepared(session, cases, by_oracle(DENSE))


@slow
def test_a_network_that_takes_only_multiples_of_32(context):
    m = OnnxBuilder()
    levels = [m.feed(m.normal(1, 2, 32, 32), [1, 2, "height", "width"], "x")]
    for _ in range(5):
        levels.append(m.node("Conv", levels[-1], m.normal(2, 2, 3, 3) / 4, strides=[2, 2], pads=[1] * 4))
    y = levels.pop()
    while levels:
        y = m.node("Add", m.node("Resize", y, "", np.array([1, 1, 2, 2], np.float32)), levels.pop())
    model = m.model(y)
    with Session(model, context, dims={"height": (20, 640), "width": (20, 640)}) as session:
        sizes = [(32, 32), (32, 64), (64, 32), (128, 128), (96, 224), (32, 640), (640, 32), (512, 512), (640, 608)]
        assert_prepared(session, [{"x": floats(1, 2, *each)} for each in sizes], by_oracle(model))
    dims = {"height": (33, 40), "width": 64}
    with Session(model, context, dims=dims) as session, pytest.raises(OptionError, match=r"no shape within dims.*Add"):
        session.prepare()


@slow
def test_a_cache_that_starts_empty_and_a_mask_as_long_as_both(context):
    model = parsed(
        """step (float[batch, length, 8] x, float[batch, past, 8] cache, float[batch, 1, total] mask)
            => (float[batch, length, total] y, float[batch, total, 8] keys) {
            keys = Concat<axis = 1>(cache, x)
            turned = Transpose<perm = [0, 2, 1]>(keys)
            scores = MatMul(x, turned)
            y = Add(scores, mask)
        }"""
    )
    dims = {"batch": (1, 16), "length": (1, 700), "past": (0, 2000), "total": (2, 2700)}
    sizes = [(b, n, past) for b in (1, 3) for n in (1, 2, 30, 99, 699) for past in (0, 1, 77) if n + past > 1]
    cases = [
        {"x": floats(b, n, 8), "cache": floats(b, past, 8), "mask": floats(b, 1, n + past)} for b, n, past in sizes
    ]
    with Session(model, context, dims=dims) as session:
        assert_prepared(session, cases, by_oracle(model))


@slow
def test_an_input_of_unknown_rank_is_prepared_at_those_that_the_model_takes(context):
    model = onnx.load_from_string(
        parsed("turn (float[1] x) => (float[1] y) { t = Transpose<perm = [1, 0]>(x) y = MatMul(w, t) }", w=WEIGHTS)
    )
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.ClearField("shape")
    with Session(model.SerializeToString(), context) as session:
        cases = [{"x": floats(rows, 8)} for rows in (1, 5, 30, 100)]
        assert assert_prepared(session, cases, by_oracle(model.SerializeToString())) <= 4
    model.graph.node[0].attribute[0].ints.extend([2, 3, 4])
    with Session(model.SerializeToString(), context) as session, pytest.raises(OptionError, match="no shape for 'x'"):
        session.prepare()


def test_an_optional_input_given_or_not(context):
    model = parsed("shift (float[n, 8] x, float[8] bias) => (float[n, 8] y) { y = Add(x, bias) }", bias=WEIGHTS[0])
    cases = [{"x": floats(n, 8)} | given for n in (2, 8) for given in ({}, {"bias": WEIGHTS[1]})]
    with Session(model, context, dims={"n": (2, 8)}) as session:
        assert assert_prepared(session, cases, by_oracle(model)) == 2


@slow
def test_tflite_whose_inputs_must_be_equally_long(context):
    writer = ModelWriter()
    main = writer.main
    total = main.apply("ADD", [main.input("a", [-1, 8]), main.input("b", [-1, 8])], options("Add"))
    main.output(main.apply("FULLY_CONNECTED", [total, main.constant(WEIGHTS), None], options("FullyConnected")))
    model = writer.bytes()
    cases = [{"a": floats(a, 8), "b": floats(b, 8)} for a, b in [(1, 1), (2, 2), (9, 9), (70, 70), (70, 1), (1, 70)]]
    with Session(model, context, dims={"a_dim0": (1, 100), "b_dim0": (1, 100)}) as session:
        assert_prepared(session, cases, lambda feeds: litert(model, feeds))


@slow
def test_a_stage_after_a_size_that_comes_from_data(context):
    model = parsed("""places (float[n] x) => (float[1, count] y) {
        positive = Relu(x)
        found = NonZero(positive)
        numbers = Cast<to = 1>(found)
        y = Sin(numbers)
    }""")
    cases = [{"x": x} for n in (2, 17, 40) for x in (floats(n), -np.ones(n, np.float32), np.eye(n, dtype="f4")[0])]
    with Session(model, context, dims={"n": (2, 40)}) as session:
        assert_prepared(session, cases, by_oracle(model))


def test_tuning_results_hold_for_a_size_class_and_after_a_restart(context, tmp_path):
    file = tmp_path / "tuning.csv"
    with Session(DENSE, context, tuning="rapid", tuning_budget=1e-6, tuning_file=file) as session:
        assert_right(session, [{"x": floats(1, 300, 8)}, {"x": floats(3, 101, 8)}], by_oracle(DENSE))
        engine = internals(session)[1]
        length = 256 if engine.target.warp_groups else 96
        assert [each.label for each in engine.tuning_results] == [f"matmul 2x{length}x8 by 1x8x8"]
    with Session(DENSE, context, tuning_file=file) as session:
        assert all(each.tuned for each in session.profile({"x": floats(7, 41, 8)}).kernels)
        assert (session.tuner.hits, session.tuner.misses) == (1, 0)
        assert not any(each.tuned for each in session.profile({"x": floats(1, 20, 8)}).kernels)


@slow
def test_prepare_tunes_each_size_class(context, tmp_path):
    settings = {"tuning_file": tmp_path / "tuning.csv", "dims": {"batch": 1, "length": (1, 500)}}
    with Session(DENSE, context, tuning="rapid", tuning_budget=1e-6, **settings) as session:
        session.prepare()
    with Session(DENSE, context, **settings) as session:
        assert_right(session, [{"x": floats(1, length, 8)} for length in (1, 48, 384, 500)], by_oracle(DENSE))
        assert (session.tuner.hits, session.tuner.misses) == (3 if internals(session)[1].target.warp_groups else 4, 0)
