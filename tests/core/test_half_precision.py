"""What precision="fp16" stores in half precision, and what it must not."""

import numpy as np
import pytest
from core.harness import assert_close
from core.onnx_sketch import OnnxSketch, oracle

from clinfer import Session


@pytest.fixture(params=["layered", pytest.param("fused", marks=pytest.mark.slow)])
def check(request, context):
    """The layered back end stores the most, so it has the most to lose."""

    def run(m, output, tolerance=1e-2):
        model = m.model(output)
        with Session(model, context, "fp16", [request.param]) as session:
            got = session.run(m.feeds)[output]
        assert np.isfinite(got).all()
        assert_close(got, oracle(model)(m.feeds)[output], tolerance)
        return got

    return run


def test_a_large_sum_scaled_to_a_mean(check):
    m = OnnxSketch()
    total = m.node("ReduceSum", m.node("Relu", m.feed(np.full((1, 112, 112, 32), 10, "f4"))), [1, 2])
    np.testing.assert_allclose(check(m, m.node("Mul", total, 1 / 112**2)), 10, rtol=1e-6)


def test_a_norm_whose_squares_overflow(check):
    m = OnnxSketch()
    x = m.node("Mul", m.floats(4, 24), 2000.0)
    size = m.node("Sqrt", m.node("ReduceMean", m.node("Pow", x, 2.0), [-1]))
    check(m, m.node("Div", x, size))


@pytest.mark.parametrize("low", [-1e9, -3.4028235e38])
def test_masks_beyond_the_range_of_half(check, low):
    m = OnnxSketch()
    seen = np.ones((2, 1, 6), "f4")
    seen[0, :, 4:], seen[1] = 0, 0
    scores = m.node("MatMul", m.floats(2, 6, 4), m.floats(2, 4, 6))
    weights = m.node("Softmax", m.node("Add", scores, m.node("Mul", m.node("Sub", 1.0, m.feed(seen)), low)))
    check(m, m.node("MatMul", weights, m.floats(2, 6, 4)))


def test_a_softmax_written_out(check):
    m = OnnxSketch()
    powers = m.node("Exp", m.feed(m.normal(3, 20) + 30))
    check(m, m.node("Div", powers, m.node("ReduceSum", powers, [1])))


def test_angles_keep_their_digits(check):
    m = OnnxSketch()
    positions = m.node("Cast", m.feed(np.arange(4090, 4100).reshape(10, 1)), to=1)
    check(m, m.node("Sin", m.node("MatMul", positions, np.geomspace(1, 1e-3, 8, dtype="f4")[None])))


def test_weights_beyond_the_range_of_half(check):
    m = OnnxSketch()
    check(m, m.node("Tanh", m.node("MatMul", m.feed(m.normal(3, 64) * 1e-6), m.normal(64, 64) * 1e5)))


def test_a_tiny_scale(check):
    m = OnnxSketch()
    x = m.floats(5, 8)
    scale = m.node("Mul", m.node("ReduceMax", x), 1e-8)
    check(m, m.node("Mul", x, scale))


def test_named_layers_stay_in_single_precision(context):
    m = OnnxSketch()
    hidden = m.node("MatMul", m.floats(3, 64), m.normal(64, 64), name="first")
    output = m.node("MatMul", hidden, m.normal(64, 64), name="second")
    model = m.model(output)
    wanted, errors, traffic = oracle(model)(m.feeds)[output], [], []
    for kept in ([], ["first", "second"]):
        with Session(model, context, "fp16", keep_fp32=kept) as session:
            errors.append(np.linalg.norm(session.run(m.feeds)[output] - wanted) / np.linalg.norm(wanted))
            traffic.append(sum(kernel.nbytes for kernel in session.profile(m.feeds).kernels))
    assert errors[1] < 1e-6 and 1e-5 < errors[0] < 3e-3
    assert traffic[0] < 0.6 * traffic[1]
