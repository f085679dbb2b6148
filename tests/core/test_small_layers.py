"""Small layers inside a neighbour's kernel on a GPU: squeeze-and-excite, and products after a window."""

import pytest
from core.harness import CONFIGURATIONS, TARGETS, GraphBuilder, compiler_for, matrix
from core.test_in_place import conv
from core.test_persistent_plans import HOPPER

from clinfer.diagnosis.fixture import wandering
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.graph import compose

WITH_TEAMS = [each for each in CONFIGURATIONS if each.family in ("desktop", "nvidia")]


def depthwise(b, x, size=3, stride=1):
    weights, pads = b.weights(size, size, 1, x.shape[-1]), [(size // 2, size // 2)] * 2
    return b.add(b.conv(x, weights, (stride, stride), (1, 1), pads, x.shape[-1]), b.weights(x.shape[-1]))


def gated(b, x, hidden=6):
    squeezed = b.matmul(compose.mean(b, x, [1, 2], keep=False), b.weights(x.shape[-1], hidden))
    gate = b.matmul(b.mul(squeezed, b.apply("sigmoid", squeezed)), b.weights(hidden, x.shape[-1]))
    return b.mul(x, b.reshape(b.apply("sigmoid", gate), (x.shape[0], 1, 1, x.shape[-1])))


def excited(b, x):
    return conv(b, gated(b, compose.relu(b, depthwise(b, x))), 40)


def normalised(b, x):
    y = depthwise(b, x, stride=2)
    return [b.mul(compose.standardize(b, y, [-1], 1e-3), b.weights(x.shape[-1])), compose.mean(b, y, [-1])]


def separable(b, x):
    """The depthwise convolution's result is wanted too."""
    y = compose.relu(b, depthwise(b, x))
    return [y, b.add(conv(b, y, x.shape[-1]), x), b.concat([conv(b, depthwise(b, y, 5), 6), conv(b, x, 3)], -1)]


def anchors(block, shape, target=HOPPER):
    b = GraphBuilder()
    return [each.anchor.op for each in compiler_for(target).partition(b.graph(block(b, b.floats(*shape)))).groups]


def test_squeeze_and_excite_is_one_kernel_between_its_convolutions():
    assert anchors(excited, (2, 56, 56, 96)) == ["conv", "reduce", "conv"]
    assert anchors(excited, (2, 7, 7, 96), TARGETS[0]) == ["conv", "reduce", "matmul", "matmul", "conv"]


@pytest.mark.parametrize(
    ("shape", "hidden", "sums"), [((1, 7, 7, 64), 16, 1), ((1, 56, 56, 64), 16, 2), ((1, 4, 4, 960), 240, 2)]
)
def test_only_little_work_is_repeated(shape, hidden, sums):
    assert anchors(lambda b, x: gated(b, x, hidden), shape) == ["reduce"] * sums + ["mul"]


@pytest.mark.parametrize(
    ("shape", "filters", "count"), [((1, 28, 28, 192), 32, 1), ((32, 28, 28, 192), 32, 2), ((1, 7, 7, 960), 160, 2)]
)
def test_only_a_small_pointwise_convolution_joins_the_window_before_it(shape, filters, count):
    assert anchors(lambda b, x: conv(b, depthwise(b, x), filters), shape) == ["conv"] * count


@pytest.mark.parametrize(("rows", "columns", "kernels"), [(8192, 512, ["max", "matmul"]), (65536, 64, ["matmul"])])
def test_a_long_and_wide_product_reads_plain_memory(rows, columns, kernels):
    assert anchors(lambda b, x: b.matmul(compose.relu(b, x), b.weights(256, columns)), (rows, 256)) == kernels


def test_scaled_queries_are_projected_with_the_keys():
    def projected(b, x):
        queries, keys = (b.add(b.matmul(x, b.weights(8, 6)), b.weights(6)) for _ in "qk")
        return b.add(b.reshape(b.mul(queries, 0.5), (7, 2, 3)), b.reshape(keys, (7, 2, 3)))

    assert anchors(projected, (7, 8)).count("matmul") == 1


def check(fixture, monkeypatch, block, channels, choose=None):
    """The typical shape of a free case is too large for a product to join a window by itself."""
    monkeypatch.setattr("clinfer.compiler.window_fusion.MOST_POINTWISE_WORK", 1 << 40)
    free = FreeCase(lambda n: lambda b: block(b, b.floats(n(), n(), n(), channels)), fixture.half)
    fixture.check_shapes(free, [(2, 4, 4), (3, 5, 2), (1, 2, 75)], choose=choose)


@matrix(
    {"all": lambda b, x: normalised(b, gated(b, depthwise(b, conv(b, depthwise(b, x), 12))))},
    WITH_TEAMS,
    quick=1,
    slow=1,
)
def test_changing_shapes(fixture, monkeypatch, case):
    check(fixture, monkeypatch, case, 20)


BLOCKS = (excited, normalised, separable)


@matrix({f"{each.__name__}-{n}": (each, n) for each in BLOCKS for n in (7, 72, 200)}, WITH_TEAMS, quick=0, slow=1)
def test_other_schedules(fixture, monkeypatch, case):
    block, channels = case
    check(fixture, monkeypatch, block, channels, wandering(channels))
