"""A session as its caller sees it: inputs, outputs, errors, contexts and lifetime."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pyopencl as cl
import pytest
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder, oracle
from core.two_layers import FEEDS, MODEL, assert_right

import clinfer
from clinfer import Session
from clinfer.opencl import Context, DeviceArray


def on_device(context, array):
    return DeviceArray(context.upload(array), array.shape, array.dtype)


def on_host(context, array):
    result = np.empty(array.shape, array.dtype)
    context.queue.read(array.buffer, result)
    return result


def test_describes_the_model(context):
    with Session(MODEL, context) as session:
        assert session.inputs == (clinfer.TensorInfo("x", ("batch", 16), np.dtype("f4")),)
        assert [info.name for info in session.outputs] == list(session.run(FEEDS)) == ["second", "relu"]
        assert session.context is context and session.device == context.device


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "'x' is missing"),
        ({**FEEDS, "z": 1}, "no input 'z'"),
        ({"x": np.zeros((3, 15), "f4")}, r"must be float32\[batch, 16\], not float32\[3, 15\]"),
        ({"x": np.zeros(16, "f4")}, r"not float32\[16\]"),
        ({"x": np.zeros((3, 16), "i4")}, "not int32"),
        ({"x": [[1], [1, 2]]}, "no array"),
        ({"x": None}, "must be float32"),
        (FEEDS["x"], "dict of name to array"),
    ],
)
def test_wrong_inputs_are_named_and_do_no_harm(context, feeds, message):
    with Session(MODEL, context) as session:
        with pytest.raises(clinfer.InputError, match=message):
            session.run(feeds)
        assert_right(session.run(FEEDS))


def test_inputs_in_any_layout(context):
    x = FEEDS["x"]
    frozen = x.copy()
    frozen.flags.writeable = False
    with Session(MODEL, context) as session:
        for given in (
            np.asfortranarray(x),
            x.repeat(2, 1)[:, ::2],
            x.astype("f8"),
            x.astype(">f4"),
            x.tolist(),
            frozen,
        ):
            assert_right(session.run({"x": given}))
        assert session.run({"x": x[:0]})["second"].shape == (0, 16)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_the_caller_owns_the_outputs(context_on, backend):
    m = OnnxBuilder()
    x = m.floats(2, 3)
    y = m.node("Neg", x)
    model = m.model(y, m.node("Identity", y), x, m.node("Reshape", x, [6]), m.stored(m.normal(3)))
    wanted = oracle(model)(m.feeds)
    with Session(model, context_on("cpu") if backend == "fused" else "auto", backends=[backend]) as session:
        for _ in range(2):
            for name, array in session.run(m.feeds).items():
                np.testing.assert_array_equal(array, wanted[name])
                array[...] = 7
        kept = session.run(m.feeds)
        session.run({x: np.zeros((2, 3), "f4")})
    for name, array in kept.items():
        np.testing.assert_array_equal(array, wanted[name])


def test_device_arrays_in_and_out(context):
    with Session(MODEL, context) as session:
        given = on_device(context, FEEDS["x"])
        results = [session.run({"x": given}, on_device=True) for _ in range(2)]
        chained = session.run({"x": results[0]["second"]})
        assert_right(session.run({"x": given}))
    for outputs in results:
        assert_right({name: on_host(context, array) for name, array in outputs.items()})
    assert_right(chained, {"x": on_host(context, results[0]["second"])})
    np.testing.assert_array_equal(on_host(context, given), FEEDS["x"])


@pytest.mark.parametrize("keep", [False, True])
def test_a_device_array_that_passes_straight_through(context, keep):
    m = OnnxBuilder()
    x = m.floats(2, 3)
    model = m.model(m.node("Neg", x), x, m.node("Reshape", x, [6]), m.stored(m.normal(3)))
    given = on_device(context, m.feeds[x])
    with Session(model, context) as session:
        for _ in range(2):
            got = session.run({x: given}, on_device=keep)
            for name, wanted in oracle(model)(m.feeds).items():
                assert isinstance(got[name], DeviceArray if keep else np.ndarray)
                assert not keep or got[name].buffer is not given.buffer
                np.testing.assert_array_equal(on_host(context, got[name]) if keep else got[name], wanted)


def test_a_released_device_array_is_refused(context):
    given = on_device(context, FEEDS["x"])
    given.buffer.release()
    with Session(MODEL, context) as session:
        for _ in range(2):
            with pytest.raises(clinfer.ClosedError):
                session.run({"x": given})
            assert_right(session.run(FEEDS))


def test_sessions_share_a_context(context):
    with Session(MODEL, context) as outer:
        assert_right(outer.run(FEEDS))
        builds = context.builds
        with Session(MODEL, context) as inner:
            assert_right(inner.run(FEEDS))
        assert context.builds == builds
        assert_right(outer.run(FEEDS))
    assert context.loaded


def test_a_borrowed_queue_outlives_the_session(context):
    queue = cl.CommandQueue(cl.Context([context.device.handle]))
    theirs = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=FEEDS["x"])
    with Context.borrow(queue=queue) as borrowed, Session(MODEL, borrowed) as session:
        assert_right(session.run({"x": DeviceArray(theirs, FEEDS["x"].shape, "f4")}))
    after = np.empty_like(FEEDS["x"])
    cl.enqueue_copy(queue, after, theirs)
    np.testing.assert_array_equal(after, FEEDS["x"])


def test_use_after_close():
    session = Session(MODEL, "cpu")
    session.run(FEEDS)
    session.close()
    session.close()
    assert not session.context.loaded
    for call in (session.run, session.profile):
        with pytest.raises(clinfer.ClosedError):
            call(FEEDS)


def test_use_after_the_context_was_closed():
    with Context("cpu") as context:
        session = Session(MODEL, context)
        session.run(FEEDS)
    with pytest.raises(clinfer.ClosedError):
        session.run(FEEDS)
    session.close()


def test_threads_share_a_session_and_a_context(context):
    def work(seed):
        feeds = {"x": np.random.default_rng(seed).standard_normal(FEEDS["x"].shape, "f4")}
        session = sessions[seed % 2]
        if seed % 5 == 0:
            assert len(session.profile(feeds).kernels) == 2
        return session.run(feeds), feeds

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with Session(MODEL, context) as one, Session(MODEL, context) as other, ThreadPoolExecutor(4) as pool:
            sessions = one, other
            for outputs, feeds in pool.map(work, range(60)):
                assert_right(outputs, feeds)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "ScatterElements"])
def test_an_index_out_of_range_is_an_error(context, operator):
    def model_for(indices, place):
        m = OnnxBuilder()
        x, updates = m.floats(5), [m.normal(2)] * (operator == "ScatterElements")
        return m.model(m.node(operator, x, place(m, np.array(indices)), *updates, name="lookup")), m.feeds

    model, feeds = model_for([4, -5], OnnxBuilder.feed)
    with Session(model, context) as session:
        for wrong in (5, -6, 2**32):
            with pytest.raises(clinfer.InputError, match=r"out of range.*'lookup'"):
                session.run(feeds | {"x1": np.array([0, wrong])})
            np.testing.assert_array_equal(session.run(feeds)["lookup"], oracle(model)(feeds)["lookup"])
    model, feeds = model_for([0, 5], OnnxBuilder.stored)
    with pytest.raises(clinfer.Error, match="out of range"), Session(model, context) as session:
        session.run(feeds)


def with_host_layers():
    m = OnnxBuilder()
    x = m.node("Tanh", m.floats(4, 3, 3))
    both = m.node("Add", m.node("Det", x, name="det_a"), m.node("Det", m.node("Neg", x), name="det_b"))
    return m.model(m.node("Add", m.node("Unsqueeze", m.node("Exp", both), [1, 2]), x)), m.feeds


def test_host_fallback_is_announced_once(context, caplog):
    model, feeds = with_host_layers()
    ((name, wanted),) = oracle(model)(feeds).items()
    with caplog.at_level(logging.WARNING, "clinfer"), Session(model, context) as session:
        assert_close(session.run(feeds)[name], wanted, 1e-5)
        resident = session.run({"x0": on_device(context, feeds["x0"])}, on_device=True)
        assert_close(on_host(context, resident[name]), wanted, 1e-5)
        profile = session.profile(feeds)
    assert ["Det" in message for message in caplog.messages] == [True]
    assert [span.layers for span in profile.spans if span.kind == "host"] == [("det_a",), ("det_b",)]
    kinds = "".join(span.kind[0] for span in profile.spans)
    assert profile.kernels and "dh" in kinds and "hu" in kinds


def test_without_fallback_all_host_layers_are_named(context):
    with pytest.raises(clinfer.UnsupportedError, match=r"Det.*'det_a', 'det_b'"):
        Session(with_host_layers()[0], context, backends=["fused"])


def test_profile(context):
    with Session(MODEL, context) as session:
        profile = session.profile(FEEDS)
        assert_right(session.run(FEEDS))
    first, second = profile.kernels
    assert (first.layers, second.layers) == (("first", "bias", "relu"), ("second",))
    assert (second.flops, second.nbytes) == (2 * 3 * 24 * 16, 4 * (3 * 24 + 24 * 16 + 3 * 16))
    assert first.ms > 0 and first.start_ms + first.ms <= second.start_ms + 1e-6
    assert profile.kernel_ms == first.ms + second.ms <= profile.queue_ms + 1e-6
    assert profile.by_operator == {"MatMul": profile.kernel_ms}
    assert {span.kind for span in profile.spans} == {"upload", "download"}
    assert first.name in first.source and first.schedule and not first.tuned


def test_names_from_the_model_never_reach_the_source(context):
    m = OnnxBuilder()
    names = ['*/ marker"; }\n#error', "⟦1,2⟧ marker {lane} %s"]
    model = m.model(m.node("Neg", m.feed(m.normal(2, 3), name=names[0]), name=names[1]))
    with Session(model, context) as session:
        np.testing.assert_array_equal(session.run(m.feeds)[names[1]], -m.feeds[names[0]])
        (kernel,) = session.profile(m.feeds).kernels
    assert kernel.layers == (names[1],) and "marker" not in kernel.source


def test_shapes_that_a_layer_cannot_take_are_an_input_error():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }'
    session = Session(onnx.parser.parse_model(text).SerializeToString(), backends=["reference"])
    with pytest.raises(clinfer.InputError, match=r"shapes 'a' \[5\], 'b' \[6\]: Add .* do not broadcast"):
        session.run({"a": np.ones(5, "f"), "b": np.ones(6, "f")})
