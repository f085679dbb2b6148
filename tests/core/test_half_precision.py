"""What precision="fp16" stores in half precision, and what it must not."""

import numpy as np
import pytest
from core.harness import GraphBuilder, assert_close, computations
from core.onnx_builder import OnnxBuilder, oracle

from clinfer import Session
from clinfer.inspection import inspect
from clinfer.kernels import Target, template_for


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
    m = OnnxBuilder()
    total = m.node("ReduceSum", m.node("Relu", m.feed(np.full((1, 112, 112, 32), 10, "f4"))), [1, 2])
    np.testing.assert_allclose(check(m, m.node("Mul", total, 1 / 112**2)), 10, rtol=1e-6)


def test_a_norm_whose_squares_overflow(check):
    m = OnnxBuilder()
    x = m.node("Mul", m.floats(4, 24), 2000.0)
    size = m.node("Sqrt", m.node("ReduceMean", m.node("Pow", x, 2.0), [-1]))
    check(m, m.node("Div", x, size))


@pytest.mark.parametrize("low", [-1e9, -3.4028235e38])
def test_masks_beyond_the_range_of_half(check, low):
    m = OnnxBuilder()
    seen = np.ones((2, 1, 6), "f4")
    seen[0, :, 4:], seen[1] = 0, 0
    scores = m.node("MatMul", m.floats(2, 6, 4), m.floats(2, 4, 6))
    weights = m.node("Softmax", m.node("Add", scores, m.node("Mul", m.node("Sub", 1.0, m.feed(seen)), low)))
    check(m, m.node("MatMul", weights, m.floats(2, 6, 4)))


def test_a_softmax_written_out(check):
    m = OnnxBuilder()
    powers = m.node("Exp", m.feed(m.normal(3, 20) + 30))
    check(m, m.node("Div", powers, m.node("ReduceSum", powers, [1])))


def test_angles_keep_their_digits(check):
    m = OnnxBuilder()
    positions = m.node("Cast", m.feed(np.arange(4090, 4100).reshape(10, 1)), to=1)
    check(m, m.node("Sin", m.node("MatMul", positions, np.geomspace(1, 1e-3, 8, dtype="f4")[None])))


def test_weights_beyond_the_range_of_half(check):
    m = OnnxBuilder()
    check(m, m.node("Tanh", m.node("MatMul", m.feed(m.normal(3, 64) * 1e-6), m.normal(64, 64) * 1e5)))


def test_a_tiny_scale(check):
    m = OnnxBuilder()
    x = m.floats(5, 8)
    scale = m.node("Mul", m.node("ReduceMax", x), 1e-8)
    check(m, m.node("Mul", x, scale))


def opposed(operator, x, plus, minus):
    """A product whose inputs are all `x`, and whose weights are 64 of `plus` and 64 of `minus` in each column."""
    m, weights = OnnxBuilder(), np.repeat(np.float32([plus, minus]), 64)[:, None] * np.ones(32, "f4")

    def stored(values):
        """A model's own inputs stay in single precision, so this goes through a layer."""
        return m.node("MatMul", m.feed(values), np.eye(values.shape[-1], dtype="f4"))

    if operator == "Conv":
        picture = m.node("Conv", m.feed(np.full((1, 128, 3, 3), x, "f4")), np.eye(128, dtype="f4")[..., None, None])
        return m, m.node("Conv", picture, weights.T[..., None, None])
    if operator == "activations":
        weights = m.node("MatMul", m.feed(np.pad(weights, [(0, 0), (0, 96)])), np.eye(128, 32, dtype="f4"))
    return m, m.node("MatMul", stored(np.full((5, 128), x, "f4")), weights)


@pytest.mark.parametrize("operator", ["MatMul", "Conv", "activations"])
def test_products_beyond_the_range_of_half(context, operator):
    """Four products overflow, or one does, or all vanish. Every tensor fits."""
    for x, plus, minus in [(100, 200, -199), (1000, 200, -199), (2**-12, 2**-13, 2**-13)]:
        m, output = opposed(operator, x, plus, minus)
        with Session(m.model(output), context, "fp16", family="mobile") as session:
            np.testing.assert_array_equal(session.run(m.feeds)[output], 64 * x * (plus + minus))
            last = inspect(session, m.feeds).steps[-1]
        assert ("half=1" in last.schedule) == ("cl_khr_fp16" in context.device.extensions)


def test_squares_are_not_rounded_to_half_on_their_way_into_a_product():
    """Tensor cores would do that, so only the product of the plain values may use them."""
    b, target = GraphBuilder(True), Target("nvidia", 132, 512, 48 << 10, 4)
    x = b.matmul(b.floats(64, 64), b.weights(64, 64))
    square = b.slice_axis(x, 0, 0, 32)
    graph = b.graph([b.matmul(each, b.weights(64, 64)) for each in (b.mul(square, square), square)])
    assert [template_for(each, target).name for each in computations(graph, target, True)][1:] == ["tiled", "tensor"]


def test_named_layers_stay_in_single_precision(context):
    m = OnnxBuilder()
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


@pytest.mark.parametrize(("divisor", "stored"), [(4, "float16"), (9, "float16"), (3, "float32")])
def test_a_gpu_stores_an_average_of_pixels_in_half(divisor, stored):
    b = GraphBuilder(half=True)
    total = b.pool(b.floats(1, 8, 8, 16), "sum", (2, 2), (2, 2), (1, 1), [(0, 0)] * 2)
    y = b.conv(b.div(total, divisor), b.weights(3, 3, 16, 32), (1, 1), (1, 1), [(1, 1)] * 2)
    *_, pool, _ = computations(b.graph(y), Target("nvidia", 132, 512, 200 << 10, 4), half=True)
    assert [kind for _, kind in pool.outputs] == [stored]
