"""Quantized operators, and those of the com.microsoft domain."""

import numpy as np
import pytest
from onnx_format.onnx_models import MICROSOFT, Fixed, check, floats, integers

X = floats(2, 5, 16)


def microsoft(operator, *inputs, **options):
    check(f"{MICROSOFT}.{operator}", *inputs, **options)


def steps(*shape, dtype=np.uint8):
    """Seven bits, since ONNX Runtime's 16-bit sums of products saturate on some processors."""
    return integers(0, 128, *shape, dtype=dtype) if dtype == np.uint8 else integers(-64, 64, *shape, dtype=dtype)


def grid(scale, zero, dtype=np.uint8):
    return Fixed(scale, "f"), Fixed(zero, dtype)


def per_channel(count):
    return Fixed(np.abs(floats(count)) / 100 + 0.001), Fixed(np.zeros(count, np.int8))


def test_linear_conv_and_matmul():
    x, bias = (steps(2, 4, 7, 6), *grid(0.05, 70)), Fixed(integers(-900, 900, 6, dtype="i"))
    weights = Fixed(steps(6, 2, 3, 3, dtype=np.int8)), *per_channel(6)
    check("QLinearConv", *x, *weights, *grid(0.1, 120), bias, group=2, pads=[1, 1, 0, 2], tolerance=0)
    check("QLinearMatMul", *x, Fixed(steps(6, 5, dtype=np.int8)), *per_channel(5), *grid(0.1, 120), tolerance=0)
    check("ConvInteger", x[0], Fixed(steps(3, 4, 2, 2)), x[2], Fixed(9, "B"), pads=[1] * 4, tolerance=0)
    check("MatMulInteger", x[0], Fixed(steps(6, 5)), np.uint8(3), Fixed(steps(5)), tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantize_and_dequantize(dtype):
    for scale, options in [((), {}), ((5,), {}), ((16,), {"axis": -1}), ((2, 5, 4), {"axis": 2, "block_size": 5})]:
        parameters = Fixed(np.abs(floats(*scale)) / 50 + 0.005, "f"), Fixed(integers(0, 9, *scale, dtype=dtype))
        check("QuantizeLinear", X, *parameters, tolerance=0, **options)
        check("DequantizeLinear", steps(2, 5, 16).astype(dtype), *parameters, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_operators_between_quantized_tensors(dtype):
    x, y = (
        (steps(2, 3, 6, 6, dtype=dtype), *grid(0.05, 40, dtype)),
        (steps(3, 1, 6, dtype=dtype), *grid(0.03, 9, dtype)),
    )
    result = grid(0.043, 20, dtype)
    for operator, inputs, options in [
        ("QLinearAdd", [*x, *y, *result], {}),
        ("QLinearMul", [*x, *y, *result], {}),
        ("QLinearSigmoid", [*x, *result], {}),
        ("QLinearLeakyRelu", [*x, *result], {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", [*x, *result], {"channels_last": 0}),
        ("QLinearGlobalAveragePool", [*x, *result], {"channels_last": 1}),
        ("QLinearAveragePool", [*x, *result], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("QLinearConcat", [*result, *x, x[0], *y[1:]], {"axis": 1}),
        ("QLinearWhere", [floats(6, 6) > 0, *x, *y, *result], {}),
    ]:
        microsoft(operator, *inputs, tolerance=1, **options)


@pytest.mark.parametrize("transposed", [0, 1])
def test_quantized_gemm(transposed):
    weights = Fixed(steps(*[(6, 5), (5, 6)][transposed], dtype=np.int8))
    inputs = steps(3, 6), *grid(0.05, 70), weights, *per_channel(5), Fixed(integers(-900, 900, 5, dtype="i"))
    microsoft("QGemm", *inputs, transB=transposed, alpha=0.5)
    microsoft("QGemm", *inputs, *grid(0.02, 100), transB=transposed, tolerance=0)


def test_dynamically_quantized_products():
    weights, (scale, zero) = Fixed(steps(16, 7, dtype=np.int8)), per_channel(7)
    microsoft("DynamicQuantizeMatMul", X, weights, scale, zero, floats(7))
    microsoft("MatMulIntegerToFloat", steps(2, 5, 16), weights, np.float32(0.1), scale, np.uint8(8), zero, floats(7))
    matrices = [Fixed(steps(1, rows, 12, dtype=np.int8)) for rows in (16, 3)]
    grids = [*grid([0.004], [0], np.int8), *grid([0.01], [2], np.int8)]
    microsoft("DynamicQuantizeLSTM", X, *matrices, *[None] * 5, *grids, hidden_size=3, outputs=3, tolerance=1e-2)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_block_quantized_weights(bits, with_zeros):
    packed, scales = Fixed(integers(0, 256, 6, 3, 2 * bits, dtype="B")), Fixed(floats(6, 3) / 100)
    zeros = Fixed(integers(0, 256, 6, -(-3 * bits // 8), dtype="B")) if with_zeros else None
    options = {"bits": bits, "block_size": 16}
    microsoft("MatMulNBits", floats(2, 3, 40), packed, scales, zeros, None, floats(6), K=40, N=6, **options)
    microsoft(
        "GatherBlockQuantized", Fixed(packed.array.reshape(6, -1)), integers(0, 6, 2, 4), scales, zeros, **options
    )


def test_fused_float_operators():
    vectors = [floats(16, seed=seed) for seed in range(3)]
    microsoft("Gelu", X)
    microsoft("QuickGelu", X, alpha=1.3)
    microsoft("BiasGelu", X, vectors[0])
    microsoft("FastGelu", X, vectors[0])
    microsoft("SkipLayerNormalization", X, X[::-1].copy(), *vectors, outputs=["y", "", "", "sum"])
    microsoft("SkipSimplifiedLayerNormalization", X, X[::-1].copy(), vectors[0], outputs=["y", "", "", "sum"])
    microsoft("FusedMatMul", X, floats(2, 3, 16), transB=1, alpha=0.3)
    microsoft("FusedMatMul", X, floats(16, 5, 3), transBatchA=1, transBatchB=1)
    microsoft("FusedGemm", X[0], floats(16, 3), floats(3), activation="LeakyRelu", activation_alpha=0.2)
    microsoft("FusedConv", floats(1, 2, 5, 5), floats(3, 2, 3, 3), activation="Clip", activation_params=[0.0, 2.0])
    tokens, segments = integers(0, 9, 2, 5, dtype="i"), integers(0, 2, 2, 5, dtype="i")
    tables, mask = (floats(9, 16), floats(8, 16), floats(2, 16)), np.tri(2, 5, 2, dtype="i")
    microsoft("EmbedLayerNormalization", tokens, segments, *tables, *vectors[:2], mask, outputs=2)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "mask",
    [None, np.array([5, 3], "i"), np.tri(2, 5, 2, dtype="i"), np.tri(10, 5, dtype="i").reshape(2, 5, 5)],
    ids=["none", "ends", "keys", "pairs"],
)
def test_attention(mask, causal):
    options = {"num_heads": 4, "unidirectional": causal}
    microsoft("Attention", X, floats(16, 48) / 4, floats(48), mask, None, floats(1, 4, 5, 5), **options)
    microsoft("MultiHeadAttention", X, X[::-1].copy(), floats(2, 5, 8), floats(40), mask, **options)
    weights = Fixed(steps(16, 48, dtype=np.int8)), floats(48), np.float32(0.02), np.float32(0.01)
    microsoft("QAttention", steps(2, 5, 16), *weights, mask, np.uint8(60), np.int8(0), **options)


def test_attention_with_a_cache():
    options = {"num_heads": 4, "unidirectional": 1}
    microsoft("Attention", X, floats(16, 48) / 4, floats(48), None, floats(2, 2, 4, 3, 4), outputs=2, **options)
    past = floats(2, 4, 3, 4), floats(2, 4, 3, 4, seed=1)
    microsoft("MultiHeadAttention", X, X[::-1].copy(), X * 2, None, None, None, *past, outputs=3, **options)


@pytest.mark.parametrize(("batch", "new", "past"), [(2, 5, 0), (2, 1, 6), (1, 3, 4)])
@pytest.mark.parametrize(
    "options",
    [{}, {"local_window_size": 3, "softcap": 2.0}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}],
    ids=str,
)
def test_group_query_attention(batch, new, past, options):
    cache = [floats(batch, 2, past, 16, seed=seed) for seed in range(2)]
    lengths = np.full(batch, past + new - 1, "i"), np.int32(past + new)
    turns = [np.cos(floats(9, 8)), np.sin(floats(9, 8))] if options.get("do_rotary") else []
    apart = floats(batch, new, 64), floats(batch, new, 32), floats(batch, new, 32, seed=1)
    for inputs in apart, (np.concatenate(apart, 2), None, None):
        microsoft(
            "GroupQueryAttention", *inputs, *cache, *lengths, *turns, num_heads=4, kv_num_heads=2, outputs=3, **options
        )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    turns = np.cos(floats(9, 2)), np.sin(floats(9, 2))
    microsoft("RotaryEmbedding", X, integers(0, 9, 2, 5), *turns, interleaved=interleaved)
    microsoft("RotaryEmbedding", X, np.array([2]), *turns, interleaved=interleaved, num_heads=2, rotary_embedding_dim=4)
