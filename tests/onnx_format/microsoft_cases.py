"""Seeded draws from the optional inputs, outputs and attributes of each com.microsoft operator.

A case is (inputs, options for `one_node`). Every draw is one that ONNX Runtime's CPU kernel accepts.
"""

import functools

import numpy as np
from onnx import TensorProto, helper
from onnx_format.onnx_models import Fixed

CASES = {}
TOLERANCE = 2e-5
ONE_STEP = 1


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.one(None, value)

    def stored(self, array):
        """In the model, or fed: ONNX Runtime packs stored weights for other kernels."""
        return self.one(array, Fixed(array))

    def attributes(self, **choices):
        """Each is left out, or takes one of its values."""
        return {name: value for name, values in choices.items() if (value := self.one(None, *values)) is not None}

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def integers(self, low, high, *shape, dtype=np.int32):
        return np.asarray(self.rng.integers(low, high, shape)).astype(dtype)

    def steps(self, dtype, *shape):
        """Seven bits, since ONNX Runtime's 16-bit sums of products saturate on some processors."""
        return self.integers(*((-64, 64) if np.iinfo(dtype).min else (0, 128)), *shape, dtype=dtype)

    def scale(self, *shape, size=0.05):
        return np.asarray(self.rng.uniform(size / 2, size, shape), np.float32)

    def grid(self, dtype, optional=False):
        """A scale and a zero point."""
        zero = Fixed(self.steps(dtype))
        return Fixed(self.scale()), self.maybe(zero) if optional else zero

    def quantized(self, dtype, *shape, optional=False):
        return self.steps(dtype, *shape), *self.grid(dtype, optional)


def case(*operators, tolerance=TOLERANCE):
    def register(function):
        CASES.update({operator: (functools.partial(function, operator), tolerance) for operator in operators})

    return register


@case("Gelu", "QuickGelu", "BiasGelu", "FastGelu")
def _(operator, d):
    x = 3 * d.floats(*d.one((6,), (3, 6), (2, 3, 6)))
    bias = {"BiasGelu": [d.floats(6)], "FastGelu": [d.maybe(d.floats(6))]}.get(operator, [])
    return [x, *bias], d.attributes(alpha=[1.0, -0.5]) if operator == "QuickGelu" else {}


@case("FusedConv")
def _(operator, d):
    rank, group = d.one(1, 2, 2, 3), d.one(1, 2, 4)
    options = d.attributes(strides=[[2] * rank], kernel_shape=[[3] * rank]) | {"group": group}
    options |= d.one({}, {"pads": [1] * 2 * rank}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"})
    extent = 6 if {"pads", "auto_pad"} & set(options) else 4
    if extent == 4 and d.one(False, True):
        options["dilations"], extent = [2] * rank, 2
    if "strides" in options:
        extent //= 2
    parameters = {"LeakyRelu": [0.3], "Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}
    if name := d.one(None, "Relu", "Tanh", "Sigmoid", "HardSwish", *parameters):
        options |= {"activation": name} | ({"activation_params": parameters[name]} if name in parameters else {})
    weights, addend = d.floats(4, 4 // group, *[3] * rank) / 4, d.floats(2, 4, *[extent] * rank)
    return [d.floats(2, 4, *[6] * rank), d.stored(weights), d.maybe(d.floats(4)), d.maybe(addend)], options


@case("FusedGemm")
def _(operator, d):
    options = d.attributes(transA=[0, 1], transB=[0, 1], alpha=[0.5], beta=[0.0, 2.0])
    parameters = dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"], ())
    parameters |= dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu", "Celu"], ("alpha",))
    parameters |= dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta"))
    parameters["Selu"] = ("alpha", "gamma")
    name = d.one(*parameters)
    options |= {"activation": name} | {f"activation_{each}": float(d.scale(size=1)) for each in parameters[name]}
    left, right = d.floats(3, 5), d.floats(5, 4)
    left, right = left.T if options.get("transA") else left, right.T if options.get("transB") else right
    return [left, d.stored(right), d.maybe(d.floats(*d.one((), (4,), (3, 1), (3, 4))))], options


@case("FusedMatMul")
def _(operator, d):
    options = d.attributes(transA=[0, 1], transB=[0, 1], transBatchA=[0, 1], transBatchB=[0, 1], alpha=[0.3])
    batched = options.get("transBatchA") or options.get("transBatchB")
    batch = d.one((2,), (2, 6))

    def operand(side, *matrix):
        x = d.floats(*(batch if batched else d.one((), (1,), batch)), *matrix)
        if not batched and d.one(True, False, False, False):
            return d.floats(5)
        x = x.swapaxes(-1, -2) if options.get(f"trans{side}") else x
        return np.moveaxis(x, -2, 0) if options.get(f"transBatch{side}") else x

    left, right = operand("A", 3, 5), operand("B", 5, 4)
    if right.ndim == 1 < left.ndim and options.pop("transA", 0):  # ONNX Runtime misreads this pair.
        left = left.swapaxes(-1, -2)
    return [left, d.stored(right)], options


@case("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _(operator, d):
    shape = d.one((3, 8), (2, 3, 8))
    skip = d.floats(*d.one(shape, (3, 8), (1,) * (len(shape) - 2) + (3, 8)))
    vectors = [d.maybe(d.stored(d.floats(8))) for _ in range(1 if "Simplified" in operator else 2)]
    outputs = ["y", *(d.one("", name) for name in ("mean", "inverse", "sum"))]
    return [d.floats(*shape), skip, d.stored(d.floats(8)), *vectors], d.attributes(epsilon=[0.1]) | {"outputs": outputs}


@case("EmbedLayerNormalization")
def _(operator, d):
    segments, segment_table = d.one((None, None), (d.integers(0, 2, 2, 5), d.floats(2, 8)))
    mask, positions = d.integers(0, d.one(2, 3), 2, 5), d.integers(0, 7, d.one(1, 2), 5)
    inputs = [d.integers(0, 9, 2, 5), segments, d.floats(9, 8), d.floats(7, 8), segment_table, d.floats(8), d.floats(8)]
    options = d.attributes(epsilon=[0.1], mask_index_type=[0, 1]) | {"outputs": d.one(2, 3)}
    return [*inputs, d.maybe(mask), d.maybe(positions)], options


def masking(d, batch, queries, keys, with_starts):
    """A mask and attributes. A query may see no key only where hidden keys are not so far down as to lose digits."""
    options = d.attributes(unidirectional=[0, 1, 1], scale=[0.0, 0.7], mask_filter_value=[-3.0]) | {"num_heads": 2}
    least = 0 if "mask_filter_value" in options else 1
    flags, pairs = d.integers(-1, 3, batch, keys), d.integers(0, 2, batch, queries, keys)
    flags[..., :least] = pairs[..., :least] = 1
    ends = d.integers(least, keys + 1, batch)
    bounds = np.concatenate([ends, d.integers(0, 1 if least else keys, batch)])
    return d.one(None, flags, pairs, ends, *[bounds] * with_starts), options


def attention_bias(d, batch, heads, queries, keys):
    return d.maybe(d.floats(d.one(1, batch), d.one(1, heads), queries, keys))


@case("Attention", "QAttention")
def _(operator, d):
    batch, count, earlier = d.one(1, 3), d.one(1, 4), d.one(None, 0, 3)
    past, keys = None if earlier is None else d.floats(2, batch, 2, earlier, 4), count + (earlier or 0)
    mask, options = masking(d, batch, count, keys, with_starts=True)
    options["outputs"] = d.one(1, 2) if past is None else 2
    if operator == "QAttention":
        dtype, columns = d.one(np.uint8, np.int8), d.one((), (24,))
        inputs = [d.steps(np.uint8, batch, count, 6), d.stored(d.steps(dtype, 6, 24)), d.floats(24)]
        zeros = d.maybe(d.steps(np.uint8)), d.maybe(d.steps(dtype, *columns))
        return [*inputs, d.scale(size=0.01), d.scale(*columns, size=0.005), mask, *zeros, past], options
    if options["outputs"] == 1:
        options |= d.attributes(qkv_hidden_sizes=[[6, 6, 12]])
    inputs = [d.floats(batch, count, 6), d.stored(d.floats(6, 24) / 3), d.floats(24), mask, past]
    return [*inputs, attention_bias(d, batch, 2, count, keys) if past is None else None], options


@case("MultiHeadAttention")
def _(operator, d):
    batch, queries, new, earlier = d.one(1, 3), d.one(1, 3, 5), d.one(1, 3, 5), d.one(None, None, 0, 2)
    depth, keys = 4 if earlier is not None else d.one(4, 6), new + (earlier or 0)
    past = [] if earlier is None else [d.floats(batch, 2, earlier, 4) for _ in range(2)]
    key, value = d.floats(batch, new, 8), d.floats(batch, new, 2 * depth)
    if not past and depth == 4 and d.one(False, True):
        key, value = d.floats(batch, 2, new, 4), d.floats(batch, 2, new, 4)
    mask, options = masking(d, batch, queries, keys, with_starts=False)
    inputs = [d.floats(batch, queries, 8), key, value, d.maybe(d.floats(16 + 2 * depth)), mask]
    options["outputs"] = 3 if past else d.one(1, 3)
    return [*inputs, attention_bias(d, batch, 2, queries, keys), *past], options


@case("GroupQueryAttention")
def _(operator, d):
    phase, shared = d.one("prompt", "token", "continuation"), d.one(1, 2, 4)
    batch, count = 1 if phase == "continuation" else d.one(1, 3), 1 if phase == "token" else d.one(2, 4)
    total = count if phase == "prompt" else count + 3
    options = d.attributes(scale=[0.0, 0.4], softcap=[0.0, 2.0], do_rotary=[0, 1, 1], rotary_interleaved=[0, 1])
    options |= d.one({"causal": 0}, *[d.attributes(local_window_size=[-1, 1, 3], causal=[1])] * 3)
    ends = d.integers(1, total + 1, batch)
    if phase == "prompt" and options.get("local_window_size", -1) > 0:
        ends[:] = total  # The result is unspecified for padding whose window holds nothing else.
    ends[0] = total
    room = d.one(total - count, total + 2)
    past = [d.floats(batch, shared, room, 32) for _ in range(2)]
    inputs = [d.floats(batch, count, 32 * heads) / 2 for heads in (4, shared, shared)]
    inputs = d.one(inputs, [np.concatenate(inputs, 2), None, None])
    if room > total and inputs[1] is not None and d.one(False, True):  # Another layer has filled the cache.
        inputs[1:] = [each[:, :0] for each in inputs[1:]]
    elif phase == "prompt":
        past = d.one(past, [None, None])
    angles = d.floats(16, d.one(8, 16))
    turns = [np.cos(angles), np.sin(angles)] if options.get("do_rotary") else [None, None]
    positions = d.maybe(d.integers(0, 9, batch, count + d.one(0, 0, 1), dtype=np.int64))
    inputs += [*past, ends - 1, np.full(d.one((), (1,)), total, np.int32), *turns, positions]
    options |= {"num_heads": 4, "kv_num_heads": shared, "outputs": 3}
    return [*inputs, attention_bias(d, batch, 4, count, total)], options


@case("RotaryEmbedding")
def _(operator, d):
    batch, count, turned = d.one(1, 2), d.one(1, 3), d.one(0, 4, 8)
    options = d.attributes(interleaved=[0, 1], scale=[1.0, 2.0], num_heads=[3], is_packed_batching=[0])
    if turned:
        options |= {"rotary_embedding_dim": turned, "num_heads": 3}
    angles = d.floats(9, d.one(turned // 2 or 4, 4))
    positions = d.integers(0, 6, *d.one((), (1,), (batch, count)), dtype=np.int64)
    x = d.floats(*d.one((batch, count, 24), (batch, 3, count, 8)))
    return [x, d.stored(positions), np.cos(angles), np.sin(angles)], options


@case("QuantizeLinear", "DequantizeLinear")
def _(operator, d):
    dtype, options = d.one(np.uint8, np.int8, np.uint16, np.int16), d.attributes(axis=[0, 1, -1])
    shape = d.one((), ((2, 3, 4)[options.get("axis", 1)],))
    zero = d.stored(d.steps(dtype, *shape))
    if operator == "QuantizeLinear":
        return [4 * d.floats(2, 3, 4), d.stored(d.scale(*shape)), d.maybe(zero)], options
    if d.one(True, False, False, False):
        return [d.steps(np.int32, 2, 3, 4), d.scale(*shape)], options
    return [d.steps(dtype, 2, 3, 4), d.stored(d.scale(*shape)), d.maybe(zero)], options


@case("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", tolerance=ONE_STEP)
def _(operator, d):
    dtype, count = d.one(np.uint8, np.int8), 2 if operator in ("QLinearAdd", "QLinearMul") else 1
    shapes, optional = [d.one((), (5,), (3, 1), (2, 3, 5)) for _ in range(count)], count == 1
    inputs = [x for shape in shapes for x in d.quantized(dtype, *shape, optional=optional)]
    options = d.attributes(alpha=[0.3]) if operator == "QLinearLeakyRelu" else {}
    return [*inputs, *d.grid(dtype, optional)], options


@case("QLinearSoftmax", tolerance=ONE_STEP)
def _(operator, d):
    dtype = d.one(np.uint8, np.int8)
    result = Fixed(d.one(1 / 256, 1 / 255, 0.011), np.float32), Fixed(np.iinfo(dtype).min + d.one(0, 3), dtype)
    options = d.attributes(axis=[0, 1, -2]) | {"attributes": {"opset": d.one(11, 13)}}
    return [*d.quantized(dtype, 2, 3, 5, optional=True), *result], options


@case("QLinearAveragePool", "QLinearGlobalAveragePool", tolerance=ONE_STEP)
def _(operator, d):
    dtype, rank, options = d.one(np.uint8, np.int8), d.one(1, 2, 2, 3), d.attributes(channels_last=[0, 1])
    extents, windowed = [d.one(5, 6, 7) for _ in range(rank)], operator == "QLinearAveragePool"
    if windowed:
        options |= d.attributes(strides=[[2] * rank, [3] * rank], ceil_mode=[0, 1], count_include_pad=[0, 1])
        pads = [{"pads": [1] * 2 * rank}, {"pads": [0] * rank + [1] * rank}]
        options |= d.one({}, *pads, *({"auto_pad": name} for name in ("SAME_UPPER", "SAME_LOWER", "VALID")))
        options["kernel_shape"] = [3] * rank
    shape = (2, *extents, 3) if options.get("channels_last") else (2, 3, *extents)
    return [*d.quantized(dtype, *shape), *d.grid(dtype)], options


@case("QLinearConcat", tolerance=ONE_STEP)
def _(operator, d):
    dtype, axis = d.one(np.uint8, np.int8), d.one(0, 1, -1)
    result = d.grid(dtype)
    parts = [(d.steps(dtype, 2, 3, 4), *d.one(result, d.grid(dtype))) for _ in range(d.one(1, 2, 3))]
    return [*result, *(x for part in parts for x in part)], {"axis": axis}


@case("QLinearWhere", tolerance=ONE_STEP)
def _(operator, d):
    dtype, shapes = d.one(np.uint8, np.int8), [d.one((5,), (3, 1), (2, 3, 5)) for _ in range(3)]
    choices = [x for shape in shapes[1:] for x in d.quantized(dtype, *shape)]
    return [d.floats(*shapes[0]) > 0, *choices, *d.grid(dtype)], {}


@case("QGemm")
def _(operator, d):
    kind, weights_kind = d.one((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    options, columns = d.attributes(transA=[0, 1], transB=[0, 1], alpha=[0.5]), d.one((), (1,), (4,))
    x = d.quantized(kind, *((5, 3) if options.get("transA") else (3, 5)))
    weights = d.stored(d.steps(weights_kind, *((4, 5) if options.get("transB") else (5, 4))))
    grid = d.stored(d.scale(*columns, size=0.005)), d.stored(d.steps(weights_kind, *columns))
    bias = d.maybe(d.integers(-900, 900, *d.one((), (4,), (3, 1), (3, 4))))
    return [*x, weights, *grid, bias, *d.one((), d.grid(kind), d.grid(kind)[:1])], options


@case("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def _(operator, d):
    kind, weights_kind = d.one((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    shape, batch = d.one((5,), (3, 5), (2, 3, 5)), d.one((), (), (2,))
    columns = d.one((), (1,), (*batch, 1, 4) if batch else (4,))
    if len(shape) == 1 and batch:
        shape = (1, 5)
    weights, scale = d.stored(d.steps(weights_kind, *batch, 5, 4)), d.stored(d.scale(*columns, size=0.005))
    zero, bias = d.maybe(d.stored(d.steps(weights_kind, *columns))), d.maybe(d.floats(4))
    if operator == "DynamicQuantizeMatMul":
        return [
            d.one(np.abs, np.negative, np.positive, np.zeros_like)(d.floats(*shape)),
            weights,
            scale,
            zero,
            bias,
        ], {}
    x, x_scale, x_zero = d.quantized(kind, *shape, optional=True)
    if bias is None and len(shape) > 1:
        x_scale = d.one(x_scale, d.scale(*shape[:-1], 1))
    return [x, weights, *d.one((x_scale, scale), (scale, x_scale)), x_zero, zero, bias], {}


@case("DynamicQuantizeLSTM", tolerance=1e-2)  # Its activations stay in float here.
def _(operator, d):
    options = d.attributes(direction=["forward", "reverse", "bidirectional"], clip=[0.4], input_forget=[0, 1])
    ways, dtype = 1 + (options.get("direction") == "bidirectional"), d.one(np.uint8, np.int8)
    functions = {
        "activations": ["HardSigmoid", "Softsign", "Tanh"],
        "activation_alpha": [0.3],
        "activation_beta": [0.4],
    }
    options |= {name: values * ways for name, values in d.one({}, functions).items()}
    shape = d.one((ways,), (ways, 12))
    zero = Fixed(np.full(shape, 64 if dtype == np.uint8 else 0, dtype))
    matrices = [d.stored(d.steps(dtype, ways, rows, 12)) for rows in (5, 3)]
    optional = d.floats(ways, 24), d.integers(0, 5, 2), d.floats(ways, 2, 3), d.floats(ways, 2, 3), d.floats(ways, 9)
    grids = [x for _ in range(2) for x in (Fixed(d.scale(*shape, size=0.004)), zero)]
    return [d.floats(4, 2, 5), *matrices, *map(d.maybe, optional), *grids], options | {"hidden_size": 3, "outputs": 3}


@case("MatMulNBits")
def _(operator, d):
    options = d.attributes(bits=[2, 4, 8], accuracy_level=[0, 1], weight_prepacked=[0])
    bits, block, depth = options.get("bits", 4), d.one(16, 32), d.one(16, 40, 64, 96)
    blocks, flat = -(-depth // block), d.one(np.ravel, np.asarray)
    packed = d.integers(0, 256, d.one(0, *[5] * 7), blocks, block * bits // 8, dtype=np.uint8)
    zeros, order = d.maybe(flat(d.integers(0, 256, 5, -(-blocks * bits // 8), dtype=np.uint8))), None
    if bits == 4:
        zeros = d.one(zeros, flat(8 + d.floats(5, blocks)))
        if depth % block == 0 and (zeros is None or zeros.dtype != np.uint8):  # ONNX Runtime would drop packed ones.
            order = d.maybe(Fixed(d.integers(0, blocks, depth)))
    scales = Fixed(flat(d.floats(5, blocks)) / 2**bits / 4)
    inputs = [
        d.floats(*d.one((), (3,), (2, 3)), depth),
        d.stored(packed),
        scales,
        zeros if zeros is None else Fixed(zeros),
    ]
    return [*inputs, order, d.maybe(d.floats(5))], options | {"K": depth, "N": 5, "block_size": block}


def narrow(name):
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name)).type


@case("GatherBlockQuantized")
def _(operator, d):
    fractional = [narrow(name) for name in ("FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT8E4M3FNUZ", "FLOAT4E2M1")]
    dtype = d.one(np.uint8, np.uint8, narrow("INT4"), narrow("UINT4"), *[d.one(*fractional)] * 2)
    shape = list(d.one((6, 48), (4, 18, 40), (3, 136)))
    rank, options = len(shape), d.attributes(block_size=[16, 32, *[0, 0] * (dtype in fractional)])
    if dtype == np.uint8:
        options |= d.attributes(bits=[2, 4, 8], gather_axis=[0]) | {"quantize_axis": d.one(-1, rank - 1)}
    else:
        options |= d.attributes(gather_axis=[0, 1, -1], quantize_axis=[0, 1, -1])
    axis, extent = options.get("quantize_axis", 1) % rank, shape[options.get("gather_axis", 0)]
    blocks = [d.one(1, n) if dtype in fractional else n for n in shape]
    blocks[axis] = -(-shape[axis] // (options.get("block_size", 128) or shape[axis]))
    if dtype in fractional:
        table, zeros = (2 * d.floats(*shape)).astype(dtype), None
    elif dtype == np.uint8:
        in_bytes = [[*each[:-1], -(-each[-1] * options.get("bits", 4) // 8)] for each in (shape, blocks)]
        table, zeros = (d.integers(0, 256, *each, dtype=dtype) for each in in_bytes)
    else:
        low = -8 if dtype == narrow("INT4") else 0
        table, zeros = (d.integers(low, low + 16, *each, dtype=dtype) for each in (shape, blocks))
    indices = d.integers(-extent - 2, extent + 2, *d.one((), (7,), (2, 4)), dtype=d.one(np.int32, np.int64))
    zeros = None if zeros is None else d.maybe(Fixed(zeros))
    return [Fixed(table), d.stored(indices), Fixed(d.floats(*blocks) / 16), zeros], options
