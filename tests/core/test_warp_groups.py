"""Hopper's templates: their packed weights on any machine, and their results on a Hopper GPU."""

import dataclasses
import random

import numpy as np
import pytest
from core.harness import Configuration, GraphBuilder, assert_close, computations
from core.test_folded_norms import FOLDED, layer_norm, stored
from floors import H100

from clinfer.compiler.passes.masks import without_repeats
from clinfer.compiler.passes.stems import regroup_stems
from clinfer.compiler.passes.zero_points import move_zero_points
from clinfer.diagnosis.cases import attention, conv, matmul, quantized
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.graph import compose, evaluate
from clinfer.kernels.packing import Panels
from clinfer.retargeting import MARK, retargeted


def residual(b):
    x = b.floats(3, 70, 192)
    hidden = compose.gelu(b, b.add(b.matmul(x, b.weights(192, 520)), b.weights(520)), False)
    return b.add(b.add(b.matmul(hidden, b.weights(520, 192)), b.weights(192)), x)


def scaled_channels(b):
    x = b.mul(b.floats(2, 9, 11, 72), b.floats(2, 1, 1, 72))
    return b.conv(x, b.weights(1, 1, 72, 40), (1, 1), (1, 1), [(0, 0)] * 2)


def tower(b):
    """Short enough to be a chain, whose links use one another's local memory."""
    x = b.floats(1, 14, 14, 64)
    for window in (3, 1, 3, 1, 3, 3):
        y = b.conv(x, b.weights(window, window, 64, 64), (1, 1), (1, 1), [(window // 2,) * 2] * 2)
        x = compose.standardize(b, b.add(x, y), [-1], 1e-5)
    return x


def normalised(*rows):
    return lambda b: b.matmul(layer_norm(b, stored(b, b.floats(*rows, 136))), b.weights(136, 72))


PRODUCTS = {
    "many_tiles": matmul((5000, 328), (328, 776)),
    "odd_columns": matmul((131, 72), (72, 37)),
    "short_sum": matmul((40000, 24), (24, 20)),
    "one_row": matmul((1, 1284), (1284, 1000)),
    "batched_weights": matmul((3, 70, 48), (3, 48, 66)),
    "residual": residual,
    "scaled_channels": scaled_channels,
    "tower": tower,
    "conv_3x3": conv((3, 29, 21, 80), (3, 3), 104),
    "conv_large_picture": conv((1, 250, 203, 32), (3, 3), 32),
    "conv_grouped": conv((2, 15, 15, 96), (3, 3), 96, groups=6),
    "conv_dilated": conv((1, 20, 19, 64), (3, 2), 48, dilation=2, pads=[(3, 1), (0, 2)]),
    "conv_strided": conv((2, 23, 21, 40), (3, 3), 64, stride=2),
    "conv_stem": conv((2, 131, 120, 3), (7, 7), 40, stride=2),
    "bytes_stem": quantized((2, 191, 150, 3), (5, 5, 3, 24), stride=2),
    "conv_winograd": conv((4, 30, 27, 160), (3, 3), 168),
    "conv_1d": conv((2, 301, 12), (5,), 24),
    "bytes": quantized((300, 400), (400, 200)),
    "bytes_3x3": quantized((2, 19, 23, 96), (3, 3, 96, 72)),
    "bytes_strided": quantized((2, 19, 23, 16), (3, 3, 16, 8), stride=2),
    **FOLDED,
}
ATTENTIONS = {
    "long": attention((2, 3), 333, 515, 64),
    "many_heads": attention((30, 12), 130, 128, 32, mask=(30, 1, 1, 128)),
    "key_mask": attention((2, 2), 70, 197, 64, mask=(2, 1, 1, 197)),
    "wide": attention((2,), 100, 90, 128),
    "uneven": attention((2,), 64, 40, 80, width=48),
    "one_key": attention((2,), 50, 1, 16),
}
FREE = {
    "conv": lambda n: conv((n(), n(), n(), 32), (3, 3), 40),
    "matmul": lambda n: matmul((n(), n(), 136), (136, 72)),
    "norm": lambda n: normalised(n(), n()),
    "attention": lambda n: attention((n(), 2), n(), n(), 32),
}
SINGLE = "many_tiles odd_columns short_sum batched_weights residual scaled_channels tower"
SINGLE += " conv_3x3 conv_grouped conv_stem conv_winograd"


def on_hopper(names, singles):
    """Parametrises `fixture` and `name`."""
    pairs = [*((name, "fp16") for name in names), *((name, "fp32") for name in singles)]
    rows = [
        pytest.param(("gpu", Configuration("nvidia", "fused", precision)), name, id=f"{name}-{precision}")
        for name, precision in pairs
    ]
    return lambda test: pytest.mark.gpu(pytest.mark.parametrize(("fixture", "name"), rows, indirect=["fixture"])(test))


def is_hoppers(schedule):
    return "warp-group" in schedule.name or schedule.name == "fed-tiled"


def drawing(seed):
    """Any schedule that fits, however far from the default."""
    chance = random.Random(seed)

    def choose(computation, schedule, target):
        if not is_hoppers(schedule):
            return schedule
        fields = {"rows": (1, 2), "down": (1, 2, 3), "across": (1, 2), "depth": (32, 64, 128), "patches": (0, 1, 1)}
        fields |= (
            dict.fromkeys(("down", "across", "slices"), (1, 2, 3, 4, 6, 12)) if schedule.name == "fed-tiled" else {}
        )
        fields |= schedule.options(computation, target)
        while True:
            changes = {name: chance.choice(values) for name, values in fields.items() if hasattr(schedule, name)}
            if (drawn := dataclasses.replace(schedule, **changes)).fits(computation, target):
                return drawn

    return choose


@on_hopper(PRODUCTS | ATTENTIONS, SINGLE.split())
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_results(fixture, name, seed):
    choose = None if seed is None else drawing(f"{name}{seed}")
    compilation = fixture.check((PRODUCTS | ATTENTIONS)[name], 1e-4 if "winograd" in name else 2e-5, choose)
    assert any(is_hoppers(x.schedule) for x in compilation.scheduled.values()) == fixture.target.warp_groups


@on_hopper(["short"], ["short"])
def test_no_stage_is_refilled_while_it_is_read(fixture, name):
    """Short sums with many stores keep the multipliers' loads waiting the longest."""
    b = GraphBuilder(fixture.half)
    x = b.matmul(b.floats(100_352, 24), b.weights(24, 144))
    for _ in range(3):
        x = b.matmul(b.matmul(b.clip(x, -6, 6), b.weights(144, 24)), b.weights(24, 144))
    first, _ = fixture.run(b.graph(b.matmul(x, b.weights(144, 1))), b.feeds)
    for _ in range(300):
        assert np.array_equal(fixture.executor.run_again(b.feeds, fixture.numbers)["y0"], first["y0"])


@on_hopper(FREE, ["matmul"])
@pytest.mark.parametrize("seed", [None, 0])
def test_free_extents(fixture, name, seed):
    case = FreeCase(FREE[name], half=True)
    shapes = case.shapes(8, extents=(1, 7, 9, 17, 64, 65))
    compilations = fixture.check_shapes(case, shapes, choose=None if seed is None else drawing(name))
    uses = (is_hoppers(x.schedule) for each in compilations for x in each.scheduled.values())
    assert any(uses) == fixture.target.warp_groups


@on_hopper(["int8", "uint8"], [])
def test_sums_are_rounded_to_bytes_and_widened_again(fixture, name):
    least = int(np.iinfo(name).min)

    def to_bytes(b, x, zero, low):
        return b.node("quantize", [x], dtype=np.dtype(name), zero=least + zero, low=least + low, high=least + 255)

    def case(b):
        # No value lies near a tie.
        x = b.add(b.mul(b.cast(quantized((9000, 48), (48, 128))(b), "f4"), 2.0**-8), 2.0**-9)
        addend = b.cast(b.integers(least, least + 256, 9000, 128, dtype=name), "f4")
        return to_bytes(b, b.sub(b.cast(to_bytes(b, x, 131, 0), "f4"), addend), 100, 60)

    (kernel,) = fixture.check(case).scheduled.values()
    assert "cvt.pack" in kernel.code.source


@on_hopper(["sigmoid", "tanh", "erf"], [])
def test_quick_functions_keep_half_precision(fixture, name):
    b = GraphBuilder(half=True)
    every_half = np.arange(1 << 16, dtype="u2").view("f2")
    graph = b.graph(b.apply(name, b.cast(b.feed(every_half), "f4")))
    got, compilation = fixture.run(graph, b.feeds)
    assert all(f"quick_{name}" in each.code.source for each in compilation.scheduled.values())
    np.testing.assert_allclose(got["y0"], evaluate(graph, b.feeds)["y0"], rtol=2.0**-10, atol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        conv((2, 131, 120, 3), (7, 7), 8, stride=2),
        conv((1, 400, 301, 1), (3, 3), 4, pads=[(0, 2), (1, 0)]),
        conv((9, 200, 203, 3), (16, 16), 72, stride=16, pads=[(0, 0)] * 2),
        quantized((2, 191, 150, 3), (5, 5, 3, 8), stride=2),
    ],
)
def test_a_regrouped_stem_gives_the_same_results(case):
    b = GraphBuilder()
    graph = b.graph(case(b))
    regrouped = regroup_stems(move_zero_points(graph, H100.left_bytes), half=True)
    (stem,) = (node for node in regrouped.nodes if node.op == "conv")
    assert stem.attrs["strides"] == (1, 1) and stem.inputs[0].shape[-1] % 8 == 0
    assert_close(evaluate(regrouped, b.feeds)["y0"], evaluate(graph, b.feeds)["y0"], 1e-4)


def test_a_mask_loses_the_axes_that_only_repeat_it():
    b = GraphBuilder()
    by_key = b.broadcast(b.floats(2, 1, 1, 5), (2, 3, 4, 5))
    mask = b.where(b.apply("less", by_key, 0), b.constant(np.ones((1, 1, 4, 1), "f4") * [1, 2, 3, 4, 5], "f4"), by_key)
    found = evaluate(b.graph([mask, without_repeats(b, mask, {})]), b.feeds)
    assert found["y1"].shape == (2, 1, 1, 5)
    np.testing.assert_array_equal(np.broadcast_to(found["y1"], mask.shape), found["y0"])


@pytest.mark.parametrize(("shape", "products"), [((4, 28, 28, 192), 1), ((1, 28, 28, 192), 0), ((9, 28, 28, 96), 0)])
def test_a_gpu_takes_winograds_method_only_for_large_layers(shape, products):
    b = GraphBuilder()
    kernels = computations(b.graph(conv(shape, (3, 3), shape[-1])(b)), H100)
    assert sum(each.main.op == "matmul" for each in kernels) == products


@pytest.mark.parametrize(("dtype", "row_bytes"), [("float16", 128), ("float16", 32), ("int8", 64)])
@pytest.mark.parametrize(("taps", "lanes"), [(1, 8), (3, 2), (9, 4)])
def test_each_thread_meets_neighbouring_columns(dtype, row_bytes, taps, lanes):
    size = np.dtype(dtype).itemsize
    slab, run, columns, width = row_bytes // size, 72, 50, 32
    weights = np.random.default_rng(0).integers(1, 100, (taps, run, columns))
    panels = Panels(1, taps * run, columns, False, width, slab * taps, together=slab, run=run, lanes=lanes, taps=taps)
    packed = panels.pack(weights, dtype).reshape(panels.panels, -1, taps, width * slab)

    tap, channel, column = np.indices(weights.shape)
    vector, quad, lane = column % width // (4 * lanes), column % (4 * lanes) // lanes, column % lanes
    offset = (vector * 4 * lanes + lane // 2 * 8 + quad * 2 + lane % 2) * row_bytes + channel % slab * size
    offset ^= offset // 128 % (row_bytes // 16) * 16
    np.testing.assert_array_equal(packed[column // width, channel // slab, tap, offset // size], weights)
    assert np.count_nonzero(packed) == weights.size


def test_retargeting_uncovers_instructions():
    plain = f".target sm_90, texmode_independent\n.reqntid 384, 1, 1\n{MARK}wgmma.fence.sync.aligned;\n"
    wanted = ".target sm_90a, texmode_independent\n.reqntid 384, 1, 1\nwgmma.fence.sync.aligned;\n"
    assert retargeted(plain.encode()).decode() == wanted
