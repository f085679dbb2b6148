"""Models that ONNX Runtime's static quantizer wrote, as integer kernels, against that runtime and the reference."""

import dataclasses
import functools
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from core.harness import CONFIGURATIONS, TARGETS, computations, matrix, traced
from core.onnx_builder import OnnxBuilder, oracle

from clinfer import Session
from clinfer.compiler.backends import parse_backends
from clinfer.compiler.options import Options
from clinfer.compiler.partition import lowered
from clinfer.graph import evaluate
from clinfer.kernels import Target

FUSED = [each for each in CONFIGURATIONS if each.backend == "fused"]
NVIDIA = Target("nvidia", 132, 1024, 48 << 10, 4)
UNSIGNED = dataclasses.replace(TARGETS[1], integer_dot="int dot_bytes();", integer_dot_left="uint8")
AVX2, VNNI = (dataclasses.replace(TARGETS[0], pair_product=each) for each in ("vpmaddwd", "vpdpwssd"))


def conv(m, x, channels, filters, size=1, groups=1, **attrs):
    weights = m.normal(filters, channels // groups, size, size) / np.float32(size * np.sqrt(channels / groups))
    weights *= m.random.uniform(0.3, 2, (filters, 1, 1, 1)).astype(np.float32)
    return m.node("Conv", x, weights, m.normal(filters) / 2, group=groups, **{"pads": [size // 2] * 4} | attrs)


def residual_network(m):
    x = m.node("Relu", conv(m, m.floats(2, 3, 18, 21), 3, 16, 3))
    x = m.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = m.node("Clip", conv(m, conv(m, x, 16, 24), 24, 24, 3, groups=24), 0.0, 1.5)
    x = m.node("Relu", m.node("Add", conv(m, inner, 24, 16), x))
    pooled = m.node("Flatten", m.node("GlobalAveragePool", x))
    return [x, m.node("Gemm", pooled, m.normal(130, 16) / 4, m.normal(130), transB=1)]


def joining_network(m):
    x = conv(m, m.floats(1, 5, 9, 8), 5, 8)
    joined = m.node("Concat", m.node("Relu", conv(m, x, 8, 12, 3, groups=2, dilations=[2, 2], pads=[2] * 4)), x, axis=1)
    padded = m.node("Pad", joined, np.array([0, 0, 0, 1, 0, 0, 1, 2]))
    return [conv(m, padded, 20, 7, 3, pads=[0] * 4, strides=[2, 1])]


def upsampling(m):
    x = m.node("Relu", m.node("ConvTranspose", m.floats(1, 6, 4, 5), m.normal(6, 8, 2, 2), m.normal(8), strides=[2, 2]))
    return [m.node("ConvTranspose", x, m.normal(8, 5, 3, 3), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])]


def projections(m):
    x, heads = m.floats(2, 9, 48), []
    for width in (48, 48, 16):
        y = m.node("Add", m.node("MatMul", x, m.normal(48, width) / 7), m.normal(width))
        heads.append(m.node("Reshape", y, np.array([2, 9, -1, 8])))
    return [m.node("Concat", *heads, axis=2)]


def random_network(m):
    """Layers in any order, on any of the tensors so far."""
    choose, made = m.random.choice, [(m.floats(2, 6, 7, 9), 6)]
    for _ in range(5):
        x, channels = made[max(len(made) - int(m.random.integers(1, 3)), 0)]
        filters = int(choose([channels, 4, 6, 18]))
        groups = int(choose([1, 1, 2, channels if filters % channels == 0 else 1]))
        y = conv(m, x, channels, filters, int(choose([1, 3, 5])), groups)
        match choose(["Relu", "Clip", "Add", "Concat", "MaxPool", "LeakyRelu", "Mul", ""]):
            case "Relu" | "LeakyRelu" as kind:
                y = m.node(kind, y)
            case "Clip":
                y = m.node("Clip", y, -0.37, 1.21)
            case "Add" | "Mul" as kind if filters == channels:
                y = m.node(kind, y, x)
            case "Concat":
                y, filters = m.node("Concat", x, y, axis=1), filters + channels
            case "MaxPool":
                y = m.node("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
        made.append((y, filters))
    return [made[-1][0]]


@functools.cache
def quantized(network, seed=0, activations="int8", weights="int8", per_channel=True, symmetric=False):
    """The model, and inputs for it. The weights have 7 bits, or ONNX Runtime's sums would saturate without VNNI."""
    from onnxruntime import quantization

    m, kinds = OnnxBuilder(seed), {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}
    model, samples = onnx.load_from_string(m.model(*network(m))), iter([m.feeds])
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantization.quantize_static(
                onnx.shape_inference.infer_shapes(model),
                path := Path(folder) / "model.onnx",
                SimpleNamespace(get_next=lambda: next(samples, None)),
                per_channel=per_channel,
                reduce_range=network is not random_network,
                activation_type=kinds[activations],
                weight_type=kinds[weights],
                extra_options={"ActivationSymmetric": symmetric},
            )
            # Larger than the samples, so that some values saturate.
            return path.read_bytes(), {name: 1.2 * m.normal(*array.shape) for name, array in m.feeds.items()}
    finally:
        logging.disable(logging.NOTSET)


def random_case(seed):
    chance = np.random.default_rng(seed)
    activations, weights = [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")][seed % 3]
    return random_network, seed, activations, weights, bool(chance.integers(2)), bool(chance.integers(2))


def assert_equal_but_for_ties(model, got, wanted):
    graph = onnx.load_from_string(model).graph
    numbers = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for name, array in wanted.items():
        (step,) = (numbers[node.input[1]] for node in graph.node if node.output[0] == name)
        steps = np.abs((got[name] - array) / step).round()
        assert len(np.unique(array)) > 20 and steps.max() <= 1 and steps.mean() <= 0.02, name


OTHERS = {
    "upsampling": (upsampling,),
    "joining": (joining_network, 0, "uint8", "int8", False),
    "projections": (projections,),
}


@pytest.fixture
def fixture(request, context_on):
    kind, configuration = request.param
    if configuration.family == "nvidia" and (context_on(kind).device.compute_capability or (0, 0)) < (8, 0):
        pytest.skip("no NVIDIA GPU of compute capability 8.0 or later")
    return functools.partial(
        Session, device=context_on(kind), precision=configuration.precision, family=configuration.family
    )


@matrix({"residual": (residual_network,)}, FUSED, slow=3)
def test_on_a_device(fixture, case):
    model, feeds = quantized(*case)
    with fixture(model, backends=["fused"]) as session:
        assert_equal_but_for_ties(model, session.run(feeds), oracle(model)(feeds))


@matrix(OTHERS | {f"seed{seed}": random_case(seed) for seed in range(3)}, FUSED, quick=0, slow=2)
def test_other_networks_on_a_device(fixture, case):
    test_on_a_device(fixture, case)


@pytest.mark.parametrize("seed", range(12 + len(OTHERS)))
def test_the_passes_keep_the_meaning(seed):
    model, feeds = quantized(*[*map(random_case, range(12)), *OTHERS.values()][seed])
    graph = traced(model, feeds)
    changed = lowered(graph, Options(parse_backends(["fused"]), False), (NVIDIA, UNSIGNED, AVX2, VNNI)[seed % 4])
    assert {node.dtype.name for node in changed.nodes if node.op in ("conv", "matmul")} == {"int32"}
    for wanted in (evaluate(graph, feeds), oracle(model)(feeds)):
        assert_equal_but_for_ties(model, evaluate(changed, feeds), wanted)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("target", [NVIDIA, UNSIGNED, TARGETS[2]])
def test_each_product_is_one_kernel_of_bytes(target, half):
    kernels = computations(traced(*quantized(residual_network, symmetric=half)), target, half)
    assert [each.main.op for each in kernels[1:]] == ["conv", "pool", "conv", "conv", "conv", "reduce", "matmul"]
    for kernel in (each for each in kernels if each.main.op in ("conv", "matmul")):
        left, right = (kernel.steps[kernel.memory_behind(each)].attr("stored") for each in kernel.main.inputs)
        assert (kernel.main.dtype, left in target.left_bytes, right) == ("int32", True, "int8")
    read = {each.attr("stored") for kernel in kernels[1:] for each in kernel.steps if each.op == "input"}
    assert read <= set(target.left_bytes)
    assert not any(each.op in ("div", "round") for kernel in kernels[1:6] for each in kernel.steps)


def test_padding_and_projections_cost_no_kernel():
    assert all(each.op != "pad" for x in computations(traced(*quantized(joining_network)), NVIDIA) for each in x.steps)
    products = [each.main for each in computations(traced(*quantized(projections)), NVIDIA) if each.main.op == "matmul"]
    assert [(each.dtype, each.shape[-1]) for each in products] == [("int32", 112)]


def convolutions(m):
    return [conv(m, m.node("Relu", conv(m, m.floats(4, 8, 40, 40), 8, 32, 3)), 32, 32, 3)]


def test_convolutions_equal_onnx_runtime_s_integer_kernels_to_the_bit():
    model, feeds = quantized(convolutions, activations="uint8")
    changed = lowered(traced(model, feeds), Options(parse_backends(["fused"]), False), NVIDIA)
    (got,), (wanted,) = evaluate(changed, feeds).values(), onnxruntime.InferenceSession(model).run(None, feeds)
    np.testing.assert_array_equal(got, wanted)


def test_ties_go_to_even_steps_whatever_the_zero_point(context):
    m = OnnxBuilder()
    x = m.feed(np.array([*np.arange(-300, 300) * 1.5, np.inf, -np.inf, 1e30, -1e30], np.float32))
    zeros = [np.int8(-128), np.int8(-3), np.int8(127), np.uint8(0), np.uint8(77)]
    model = m.model(*(m.node("QuantizeLinear", x, 3.0, zero) for zero in zeros))
    with Session(model, context, backends=["fused"]) as session:
        np.testing.assert_equal(session.run(m.feeds), oracle(model)(m.feeds))


@pytest.mark.parametrize(
    ("axis", "bias", "bias_scale", "in_integers"),
    [(1, 2**31 - 9, 1, True), (1, 900, 1.5, True), (0, 900, 1, False)],
    ids=["a bias that would overflow", "a bias with other scales", "scales along the sum"],
)
def test_what_cannot_be_summed_in_integers(axis, bias, bias_scale, in_integers):
    m = OnnxBuilder()
    scales = m.random.uniform(0.01, 0.02, 12).astype(np.float32)
    x = m.node("DequantizeLinear", m.feed(m.random.integers(0, 256, (5, 12), np.uint8)), 0.5, np.uint8(9))
    weights = m.node("DequantizeLinear", m.random.integers(-128, 128, (12, 12), np.int8), scales, axis=axis)
    offsets = m.node("DequantizeLinear", np.full(12, bias, np.int32), scales * np.float32(0.5 * bias_scale), axis=0)
    model = m.model(y := m.node("Gemm", x, weights, offsets))
    changed = lowered(traced(model, m.feeds), Options(parse_backends(["fused"]), False), NVIDIA)
    assert [node.dtype == np.int32 for node in changed.nodes if node.op == "matmul"] == [in_integers]
    np.testing.assert_allclose(evaluate(changed, m.feeds)[y], oracle(model)(m.feeds)[y], rtol=1e-6, atol=1e-4)
