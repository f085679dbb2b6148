"""The fused float operators that ONNX Runtime's optimizer writes into models."""

from collections.abc import Callable

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.converters.convolutions import convolve
from clinfer.formats.onnx.converters.elementwise import ACTIVATIONS
from clinfer.formats.onnx.converters.norms import layer_norm, rms_norm
from clinfer.formats.onnx.converters.products import gemm, matrix_product, scaled
from clinfer.formats.onnx.converters.recurrent import scaled_tanh
from clinfer.formats.onnx.converters.retired import parametric_softplus
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.operators.base import require

EPSILON = 1e-12

_FUSED_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **ACTIVATIONS,
    "Sigmoid": lambda b, x: b.apply("sigmoid", x),
    "Tanh": lambda b, x: b.apply("tanh", x),
    "Clip": lambda b, x, low, high: b.clip(x, low, high),
    "ScaledTanh": scaled_tanh,
    "ParametricSoftplus": parametric_softplus,
}


def plus(b: StageBuilder, x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else b.add(x, addend)


def _activated(b: StageBuilder, node: Node, x: Tensor, *parameters: float, **named: float) -> Tensor:
    if "activation" not in node.attrs:
        return x
    activation: Callable[..., Tensor] = node.choice("activation", "", _FUSED_ACTIVATIONS)
    return activation(b, x, *parameters, **named)


def _fused_conv(
    b: StageBuilder, node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    return _activated(b, node, plus(b, convolve(b, node, x, weights, bias), addend), *node.get("activation_params", ()))


def _fused_gemm(b: StageBuilder, node: Node, *inputs: Tensor) -> Tensor:
    named = {
        key.removeprefix("activation_"): value for key, value in node.attrs.items() if key.startswith("activation_")
    }
    return _activated(b, node, gemm(b, node, *inputs), **named)


def _fused_matmul(b: StageBuilder, node: Node, left: Tensor, right: Tensor) -> Tensor:
    left = b.move_axis(left, 0, -2) if node.get("transBatchA") else left
    right = b.move_axis(right, 0, -2) if node.get("transBatchB") else right
    return scaled(b, matrix_product(b, node, left, right), node.get("alpha", 1))


def _skip_layer_norm(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    total = b.add(plus(b, x, bias), skip)
    return *layer_norm(b, node, total, scale, shift, EPSILON), total


def _skip_rms_norm(
    b: StageBuilder, node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    total = b.add(plus(b, x, bias), skip)
    y, factor = rms_norm(b, node, total, scale, EPSILON)
    return y, b.full(factor.shape, 0, factor.dtype), factor, total


def _embed_layer_norm(
    b: StageBuilder,
    node: Node,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, ...]:
    places = compose.look_up(b, position_table, positions or b.arange(tokens.shape[1]))
    total = b.add(compose.look_up(b, token_table, tokens), places)
    require((segments is None) == (segment_table is None), "it needs both segment_ids and their embedding, or neither")
    if segments is not None and segment_table is not None:
        total = b.add(total, compose.look_up(b, segment_table, segments))
    lengths = b.full(tokens.shape[:1], 0, np.int32)
    if mask is not None:
        lengths = b.reduce(b.cast(b.apply("equal", mask, 1), np.int32), "sum", [1], keep=False)
    return layer_norm(b, node, total, scale, shift, EPSILON)[0], lengths, total


CONVERTERS: dict[str, Converter] = {
    "Gelu": lambda b, node, x: compose.gelu(b, x, False),
    "BiasGelu": lambda b, node, x, bias: compose.gelu(b, b.add(x, bias), False),
    "FastGelu": lambda b, node, x, bias=None: compose.gelu(b, plus(b, x, bias), True),
    "QuickGelu": lambda b, node, x: ACTIVATIONS["Swish"](b, x, node.get("alpha", 1.702)),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": _embed_layer_norm,
}
