"""Small graphs for each kernel template. Sizes are odd on purpose, so that every tile hangs over an end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clinfer.diagnosis.graph_builder import Case, GraphBuilder
from clinfer.graph import Shape, Tensor, compose, windows

Pads = Sequence[tuple[int, int]]


def conv(
    shape: Shape,
    window: Shape,
    filters: int,
    stride: int = 1,
    dilation: int = 1,
    pads: Pads = (),
    groups: int = 1,
    fed: bool = False,
) -> Case:
    def build(b: GraphBuilder) -> Tensor:
        extents = (*window, shape[-1] // groups, filters)
        weights, rank = b.floats(*extents) if fed else b.weights(*extents), len(window)
        padding = pads or [(size // 2, size // 2) for size in window]
        y = b.conv(b.floats(*shape), weights, [stride] * rank, [dilation] * rank, padding, groups)
        return compose.relu(b, b.add(y, b.weights(filters)))

    return build


def matmul(left: Shape, right: Shape, fed: bool = False) -> Case:
    return lambda b: b.matmul(b.floats(*left), b.floats(*right) if fed else b.weights(*right))


def packed_product(left: Shape, columns: int, *form: Any, **options: Any) -> Case:
    return lambda b: b.matmul(b.floats(*left), b.packed(left[-1], columns, *form, **options))


def coarse_product(left: Shape, columns: int, bits: int = 4, block: int = 32, zeros: str = "") -> Case:
    return lambda b: b.matmul(b.whole_steps(*left), b.packed(left[-1], columns, bits, block, zeros, coarse=True))


def pool(shape: Shape, combiner: str, window: Shape, stride: int, pads: Pads, dilation: int = 1) -> Case:
    rank = len(window)
    return lambda b: b.pool(b.floats(*shape), combiner, window, [stride] * rank, [dilation] * rank, pads)


def attention(
    heads: Shape, queries: int, keys: int, depth: int, width: int = 0, mask: Shape = (), guarded: bool = False
) -> Case:
    """`mask` is the shape of a random one. With `guarded`, it hides every key from the second query."""

    def build(b: GraphBuilder) -> Tensor:
        query, key = b.floats(*heads, queries, depth), b.floats(*heads, keys, depth)
        scores = b.mul(b.matmul(query, b.move_axis(key, -1, -2)), depth**-0.5)
        if mask:
            hidden = b.random.random(mask) < 0.4
            hidden[..., -1] = False
            if guarded:
                hidden[..., 1, :] = True
            scores = b.add(scores, b.feed(np.where(hidden, -np.inf, b.random.standard_normal(mask)), "f4"))
        weights = b.softmax(scores, -1)
        if guarded:
            weights = b.where(b.apply("isnan", weights), 0, weights)
        return b.matmul(weights, b.floats(*heads, keys, width or depth))

    return build


def decoding(heads: int, group: int, keys: int, depth: int, used: int = 0) -> Case:
    """One query for each of `heads` × `group` heads. With `used`, only so many of the keys are visible."""

    def build(b: GraphBuilder) -> Tensor:
        key, value = (compose.repeat(b, b.floats(1, heads, keys, depth), group, 1) for _ in "kv")
        scores = b.mul(b.matmul(b.floats(1, heads * group, 1, depth), b.move_axis(key, -1, -2)), depth**-0.5)
        if used:
            scores = b.where(b.apply("less", b.arange(keys), b.integers(used, used + 1, 1)), scores, -3e38)
        return b.matmul(b.softmax(scores, -1), value)

    return build


def _residual_block(b: GraphBuilder) -> Tensor:
    x = b.floats(1, 9, 7, 24)
    y = compose.relu(b, b.conv(x, b.weights(3, 3, 24, 40), (1, 1), (1, 1), [(1, 1)] * 2))
    return b.add(x, b.conv(y, b.weights(1, 1, 40, 24), (1, 1), (1, 1), [(0, 0)] * 2))


def _feed_forward(b: GraphBuilder) -> Tensor:
    hidden = compose.gelu(b, b.add(b.matmul(b.floats(2, 21, 48), b.weights(48, 136)), b.weights(136)), False)
    return b.matmul(hidden, b.weights(136, 48))


def quantized(shape: Shape, weights: Shape, stride: int = 1, dilation: int = 1) -> Case:
    """A convolution or a matrix product of bytes, which some CPUs multiply in pairs."""

    def build(b: GraphBuilder) -> Tensor:
        x = b.sub(b.cast(b.integers(-128, 128, *shape, dtype="i1"), "i4"), 3)
        factors = b.cast(b.constant(b.random.integers(-127, 128, weights), "i1"), "i4")
        pads = [(size // 2, size // 2) for size in weights[:-2]]
        return b.conv(x, factors, [stride] * 2, [dilation] * 2, pads) if pads else b.matmul(x, factors)

    return build


def _heads_split_on_store(b: GraphBuilder) -> Tensor:
    y = b.add(b.matmul(b.floats(2, 13, 20), b.weights(20, 24)), b.weights(24))
    return b.transpose(b.reshape(y, (2, 13, 3, 8)), (0, 2, 1, 3))


def _channels_first(b: GraphBuilder) -> Tensor:
    x = b.transpose(b.floats(2, 3, 11, 10), (0, 2, 3, 1))
    return b.transpose(b.conv(x, b.weights(3, 3, 3, 12), (2, 2), (1, 1), [(1, 1)] * 2), (0, 3, 1, 2))


def _transposed_conv(b: GraphBuilder) -> Tensor:
    return windows.conv_transpose(b, b.floats(1, 5, 4, 6), b.weights(3, 3, 6, 5), (2, 2), (1, 1), (0, 1), (10, 8))


PRODUCTS: dict[str, Case] = {
    "conv_3x3": conv((2, 11, 9, 16), (3, 3), 35),
    "conv_stem": conv((1, 23, 21, 3), (7, 7), 16, stride=2),
    "conv_pointwise": conv((1, 7, 7, 72), (1, 1), 130),
    "conv_deep": conv((1, 5, 5, 200), (3, 3), 20),
    "conv_1d": conv((3, 37, 6), (5,), 7, stride=3, pads=[(0, 4)]),
    "conv_3d": conv((1, 5, 6, 7, 4), (2, 3, 3), 9, stride=2),
    "conv_grouped": conv((2, 8, 7, 18), (3, 2), 15, groups=3),
    "conv_dilated": conv((1, 12, 13, 8), (3, 3), 8, dilation=3, pads=[(3, 1), (0, 5)]),
    "conv_fed_weights": conv((1, 6, 7, 10), (3, 3), 6, groups=2, fed=True),
    "conv_int32": quantized((2, 7, 6, 5), (3, 3, 5, 10)),
    "conv_int8_strided": quantized((1, 7, 15, 4), (3, 3, 4, 9), stride=2, dilation=2),
    "conv_int8_pointwise": quantized((1, 3, 5, 14), (1, 1, 14, 17)),
    "conv_winograd": conv((2, 13, 18, 36), (3, 3), 33, pads=[(1, 0), (2, 1)]),
    "conv_few_filters": conv((2, 5, 67, 6), (3, 3), 1, pads=[(1, 0), (2, 1)]),
    "conv_channels_first": _channels_first,
    "conv_transposed": _transposed_conv,
    "residual_block": _residual_block,
    "matmul_odd": matmul((37, 53), (53, 41)),
    "matmul_large": matmul((150, 320), (320, 264)),
    "matmul_one_row": matmul((1, 2100), (2100, 50)),
    "matmul_one_column": matmul((33, 19), (19,), fed=True),
    "matmul_outer": matmul((9, 1), (1, 10), fed=True),
    "matmul_batched": matmul((2, 3, 17, 12), (2, 3, 12, 21), fed=True),
    "matmul_broadcast": matmul((2, 1, 5, 7), (1, 3, 7, 6), fed=True),
    "matmul_batched_weights": matmul((2, 3, 4, 5, 9), (3, 1, 9, 11)),
    "matmul_computed_right": lambda b: b.matmul(b.weights(14, 23), b.transpose(b.mul(b.floats(18, 23), 2), (1, 0))),
    "matmul_with_itself": lambda b: b.matmul(x := b.floats(13, 13), x),
    "matmul_int8": quantized((9, 21), (21, 19)),
    "matmul_int32": lambda b: b.matmul(b.integers(-3000, 3000, 11, 29), b.integers(-3000, 3000, 29, 14)),
    "matmul_int64": lambda b: b.matmul(*(b.integers(-(2**28), 2**28, 6, 6, dtype="i8") for _ in "ab")),
    "matmul_float64": lambda b: b.matmul(*(b.feed(b.random.random((9, 9))) for _ in "ab")),
    "matmul_float16": lambda b: b.matmul(b.cast(b.floats(19, 40), "f2"), b.cast(b.weights(40, 24), "f2")),
    "heads_split_on_store": _heads_split_on_store,
    "feed_forward": _feed_forward,
}

WINDOWS: dict[str, Case] = {
    "depthwise_3x3": conv((2, 9, 11, 24), (3, 3), 24, groups=24),
    "depthwise_strided": conv((1, 13, 10, 7), (5, 5), 7, stride=2, groups=7, pads=[(1, 2), (2, 1)]),
    "depthwise_multiplied": conv((1, 8, 9, 4), (3, 3), 12, dilation=2, groups=4),
    "depthwise_long_1d": conv((2, 41, 8), (15,), 8, groups=8, fed=True),
    "max_pool": pool((2, 11, 13, 12), "max", (3, 3), 2, [(1, 1), (0, 1)]),
    "max_pool_3d_dilated": pool((1, 5, 6, 7, 3), "max", (2, 2, 2), 1, [(0, 0)] * 3, dilation=2),
    "max_pool_int8": lambda b: b.pool(
        b.integers(-128, 0, 1, 6, 9, 16, dtype="i1"), "max", (2, 2), (2, 2), (1, 1), [(0, 1)] * 2
    ),
    "average_pool": lambda b: windows.average_pool(b, b.floats(1, 9, 9, 10), (3, 3), (2, 2), (1, 1), [(1, 1)] * 2),
}

ATTENTIONS: dict[str, Case] = {
    "attention_plain": attention((2, 3), 37, 37, 32),
    "attention_odd": attention((3,), 5, 71, 7, width=13),
    "attention_key_mask": attention((2, 2), 19, 300, 16, mask=(2, 1, 1, 300)),
    "attention_square_mask": attention((1, 8), 23, 23, 64, mask=(1, 1, 23, 23)),
    "attention_masked_rows": attention((2,), 9, 18, 8, mask=(2, 9, 18), guarded=True),
    "attention_one_key": attention((), 3, 1, 4),
    "attention_wide": attention((1,), 17, 20, 128, width=96),
    "attention_one_query": decoding(2, 3, 301, 16, used=170),
    "attention_few_queries": attention((2,), 3, 141, 7, width=13, mask=(2, 3, 141), guarded=True),
}


def _every_combiner(shape: Shape, axes: Sequence[int]) -> Case:
    def build(b: GraphBuilder) -> list[Tensor]:
        x = b.floats(*shape)
        factors = b.add(b.mul(x, 0.01), 1)
        return [b.reduce(factors if each == "prod" else x, each, axes) for each in ("sum", "max", "min", "prod")]

    return build


def _layer_norm(b: GraphBuilder) -> list[Tensor]:
    x = b.add(b.floats(3, 7, 100), b.floats(3, 7, 100))
    return [x, b.add(b.mul(compose.standardize(b, x, [-1], 1e-5), b.weights(100)), b.weights(100))]


def _arg_extremes(b: GraphBuilder) -> list[Tensor]:
    x = b.integers(0, 4, 6, 45, 3)
    return [compose.arg_extreme(b, x, "max", 1), compose.arg_extreme(b, x, "min", 1, last=True)]


def _with_nan(b: GraphBuilder) -> Tensor:
    values = b.random.standard_normal((4, 70))
    values[0, 3], values[1, 69], values[2] = np.nan, np.nan, -np.inf
    return b.reduce(b.feed(values, "f4"), "max", [1])


REDUCTIONS: dict[str, Case] = {
    "combiners": _every_combiner((5, 77), [1]),
    "sum_of_columns": lambda b: b.reduce(b.floats(131, 20), "sum", [0]),
    "sum_of_scattered_axes": lambda b: b.reduce(b.floats(3, 4, 5, 2, 7), "sum", [0, 2, 4], keep=False),
    "sum_of_all": lambda b: b.reduce(b.apply("abs", b.floats(9, 1111)), "sum", [0, 1]),
    "global_mean": lambda b: compose.mean(b, b.floats(2, 7, 7, 40), [1, 2]),
    "softmax": lambda b: b.softmax(b.mul(b.floats(11, 1001), 32), 1),  # a power of two, so half holds the product
    "softmax_of_channels": lambda b: b.softmax(b.floats(2, 5, 12), 1),
    "softmax_of_one": lambda b: b.softmax(b.floats(6, 1), 1),
    "log_softmax": lambda b: compose.log_softmax(b, b.floats(300, 3), 1),
    "layer_norm": _layer_norm,
    "group_norm": lambda b: compose.standardize(b, b.floats(2, 30, 3, 4), [1, 3], 1e-5),
    "arg_extremes": _arg_extremes,
    "any_of_bools": lambda b: b.reduce(b.feed(b.random.random((17, 21)) < 0.05), "max", [1]),
    "sum_of_int64": lambda b: b.reduce(b.integers(-(2**50), 2**50, 3, 40, dtype="i8"), "sum", [1]),
    "max_with_nan": _with_nan,
}


def _sort_with_nan(b: GraphBuilder) -> Tensor:
    values = b.random.integers(0, 6, (3, 25)).astype("f4")
    values[:, [2, 11]] = np.nan
    return b.argsort(b.feed(values), 1, 25, descending=False)


def _scatter(combiner: str, axis: int) -> Case:
    return lambda b: b.scatter(b.floats(6, 90), b.integers(-6, 6, 5, 80, dtype="i8"), b.floats(5, 80), axis, combiner)


LINES: dict[str, Case] = {
    "running_sum": lambda b: b.mul(b.scan(b.floats(3, 41, 5), "sum", 1), 2),
    "running_product_reversed": lambda b: compose.running(b, b.integers(1, 3, 4, 9), "prod", 1, True, True),
    "top_k": lambda b: b.argsort(b.integers(0, 9, 2, 150, 3), 1, 7, descending=True),
    "sort_with_nan": _sort_with_nan,
    "scatter_sum": _scatter("sum", 0),
    "scatter_max": _scatter("max", 1),
    "scatter_nd": lambda b: compose.scatter_nd(b, b.floats(4, 5, 3), b.feed([[3, 0], [1, -1]], "i8"), b.floats(2, 3)),
}


def _pads(b: GraphBuilder) -> Tensor:
    x = b.floats(3, 4, 5)
    pads = [(0, 1), (5, 6), (2, 9)]
    return b.concat([b.pad(x, pads, 7, mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")], 0)


def _resize(b: GraphBuilder) -> Tensor:
    x = b.floats(1, 5, 6, 8)
    for axis, extent in ((1, 5), (2, 6)):
        x = b.resample(x, b.random.integers(0, extent, (11, 2)), b.random.random((11, 2)), axis)
    return x


def frame(shape: Shape, size: tuple[int, int], fit: str, zoom: float = 1.0, antialias: bool = True) -> Case:
    """Frames to three channels, each of them a mixture, normalised and channels first."""

    def build(b: GraphBuilder) -> Tensor:
        mix = tuple(tuple((1 + (row + at) % 3) / 4 for at in range(shape[-1])) for row in range(3))
        frames, options = b.integers(0, 256, *shape, dtype="u1"), {"zoom": zoom, "antialias": antialias}
        x = b.node("fit_frame", [frames], size=size, fit=fit, **options, mix=mix, fill=(9.0, 0.0, 200.0))
        return b.move_axis(b.mul(x, b.constant([0.01, 0.02, 0.03], np.float32)), -1, 1)

    return build


FRAMES: dict[str, Case] = {
    "frame_letterbox": frame((2, 11, 23, 3), (9, 7), "letterbox"),
    "frame_crop": frame((1, 9, 14, 4), (13, 10), "crop", zoom=1.25, antialias=False),
    "frame_wide": frame((1, 3, 700, 1), (2, 3), "stretch"),
}

MAPS: dict[str, Case] = {
    "transpose": lambda b: b.transpose(b.floats(2, 3, 4, 5, 2, 3), (5, 0, 3, 1, 4, 2)),
    "transpose_of_squares": lambda b: b.transpose(b.floats(3, 16, 24), (0, 2, 1)),
    "channel_shuffle": lambda b: b.reshape(b.move_axis(b.reshape(b.floats(7, 24), (7, 3, 8)), 1, 2), (21, 8)),
    "slices": lambda b: b.slice(b.floats(9, 10, 35), [slice(7, 1, -2), slice(1, None, 3), slice(3, 35)]),
    "reversed": lambda b: b.slice_axis(b.floats(600, 64), 1, None, None, -1),
    "pads": _pads,
    "pad_of_vectors": lambda b: b.pad(b.floats(900, 32), [(1, -2), (8, 16)], b.floats()),
    "pad_of_rows": lambda b: b.pad(b.floats(3, 45), [(1, 0), (2, 3)], 0, "reflect"),
    "concat_uneven": lambda b: b.concat([b.floats(5, 3), x := b.floats(5, 16), x, b.weights(5, 1)], 1),
    "concat_across_vectors": lambda b: b.concat([b.floats(40, extent) for extent in (17, 31, 16, 22, 26)], 1),
    "concat_of_many": lambda b: b.concat([b.floats(2, 1 + part % 2) for part in range(27)], 1),
    "tile": lambda b: compose.tile(b, b.floats(3, 1, 5), (2, 4, 3)),
    "gather_rows": lambda b: b.gather(b.weights(50, 48), b.integers(-50, 50, 2, 9, dtype="i8"), 0),
    "gather_columns": lambda b: b.gather(b.floats(4, 7), b.integers(0, 7, 19, dtype="u1"), 1),
    "gather_elements": lambda b: b.gather_elements(b.floats(5, 6, 9), b.integers(-6, 6, 4, 11, 8), 1),
    "gather_nd": lambda b: compose.gather_nd(b, b.floats(2, 4, 5, 3), b.integers(0, 4, 2, 6, 2), 1),
    "resize": _resize,
    "broadcasts": lambda b: b.sub(b.mul(b.floats(3, 1, 7), b.floats(1, 5, 1)), b.floats(7)),
    "scalar": lambda b: b.add(b.floats(), b.floats()),
}


def _tied(bits: int) -> Case:
    def build(b: GraphBuilder) -> Tensor:
        weights = b.packed(96, 75, bits)
        return b.matmul(b.gather(b.transpose(weights, (1, 0)), b.integers(-75, 75, 2, 3), 0), weights)

    return build


def gated_layer(rows: Shape, centred: bool, *form: Any, **options: Any) -> Case:
    """A norm, a gate with a bias, and a product that is added to the input."""

    def build(b: GraphBuilder) -> Tensor:
        x = b.floats(*rows, 72)
        if centred:
            y = b.add(b.mul(compose.standardize(b, x, [-1], 1e-5), b.weights(72)), b.weights(72))
        else:
            y = b.mul(b.div(x, b.apply("sqrt", compose.mean(b, b.mul(x, x), [-1]))), b.weights(72))
        gate, up = (b.matmul(y, b.packed(72, 100, *form, **options)) for _ in range(2))
        inner = b.mul(b.mul(gate, b.apply("sigmoid", gate)), b.add(up, b.weights(100)))
        return b.add(b.matmul(inner, b.packed(100, 72, *form, **options)), x)

    return build


PACKED: dict[str, Case] = {
    "packed_gate": gated_layer((1, 1), False),
    "packed_dense_gate": gated_layer((3,), True, 0),
    "packed_row": packed_product((1, 1, 200), 70),
    "packed_rows": packed_product((2, 19, 200), 70, 4, 16, "uint8"),
    "packed_row_of_bytes": packed_product((1, 136), 41, 8, 64, "uint8"),
    "packed_rows_of_bytes": packed_product((21, 136), 48, 8, 160),
    "packed_few_rows": packed_product((3, 256), 33, 2, 128, "float32"),
    "packed_dense_row": packed_product((1, 131), 70, 0),
    "packed_dense_rows": packed_product((23, 131), 70, 0),
    "packed_coarse_row": coarse_product((1, 200), 70, 4, 64, "uint8"),
    "packed_coarse_rows": coarse_product((2, 11, 200), 70),
    "packed_tied": _tied(4),
    "packed_dense_tied": _tied(0),
    "packed_elementwise": lambda b: b.add(b.reshape(b.packed(64, 40), (5, 512)), b.floats(512)),
}

CASES: dict[str, Case] = {**PRODUCTS, **PACKED, **WINDOWS, **ATTENTIONS, **REDUCTIONS, **LINES, **FRAMES, **MAPS}

_REPRESENTATIVE = (
    "conv_3x3 conv_grouped conv_deep matmul_odd matmul_batched depthwise_3x3 max_pool attention_odd "
    "packed_gate attention_key_mask attention_one_query layer_norm sum_of_columns scatter_sum concat_uneven "
    "frame_letterbox conv_winograd"
)
REPRESENTATIVE = {name: CASES[name] for name in _REPRESENTATIVE.split()}
"""Between them, these reach every template."""
