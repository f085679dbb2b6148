"""The CPU's templates with free extents: one executable, at shapes on both sides of each tile, block and stretch."""

import dataclasses

import numpy as np
import pytest
from core.harness import Configuration, Fixture
from core.test_cpu_products import operand, weights

from clinfer.diagnosis.fixture import wandering
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.graph import compose

LENGTHS = [*range(1, 15), 23, 24, 25, 47, 48, 49, 127, 128, 129, 251, 252, 253, 256, 257, 513, 1031]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]
"""The first takes the default schedules, and the others wander."""


def check(context_on, sized, shapes, seed=0):
    """Gives the schedules and code of the one executable."""
    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    if seed > 1:
        fixture.target = dataclasses.replace(fixture.target, compute_units=seed + 1, chains=False)
    (compilation,) = fixture.check_shapes(FreeCase(sized), shapes, choose=wandering(seed, 2) if seed else None)
    assert not compilation.executable.signature.pins
    return list(compilation.scheduled.values())


def names(scheduled):
    return [each.schedule.name for each in scheduled]


@pytest.mark.parametrize("seed", SEEDS)
def test_products_of_any_number_of_rows(context_on, seed):
    def sized(extent):
        rows = extent()
        return lambda b: [
            b.matmul(b.floats(rows, 40), b.weights(40, 50)),
            b.matmul(b.floats(rows, 256), b.weights(256, 300)),  # Copied, with the weights prefetched.
            b.matmul(b.floats(rows, 1700), b.weights(1700, 24)),  # The sum is taken in parts.
            b.matmul(b.floats(5 * rows, 20), b.weights(20, 7)),  # Too many rows for every short tile to be compiled.
            b.matmul(b.floats(3, rows, 9), b.floats(3, 9, 17)),
            b.matmul(operand(b, "int8", rows, 21), weights(b, "int8", 21, 19)),
        ]

    scheduled = check(context_on, sized, [(n,) for n in LENGTHS], seed)
    assert set(names(scheduled)) == {"blocked"}
    assert any("left" not in [array.name for array in each.code.local_arrays] for each in scheduled), "read in place"


@pytest.mark.parametrize("seed", SEEDS)
def test_strips_of_any_height_and_width(context_on, seed):
    def sized(extent):
        batch, height, width = extent(), extent(), extent()

        def case(b):
            planar = b.transpose(b.floats(batch, 3, height, width), (0, 2, 3, 1))
            x, steps = b.floats(batch, height, width, 12), operand(b, "uint8", batch, height, width, 7)
            return [
                b.conv(planar, b.weights(3, 3, 3, 24), (2, 2), (1, 1), [(1, 1)] * 2),
                b.conv(x, b.weights(2, 3, 12, 13), (1, 1), (1, 2), [(0, 1), (5, 2)]),
                b.conv(x, b.weights(3, 3, 12, 8), (2, 2), (1, 1), [(height % 2, 1), (width % 2, 1)]),
                b.conv(b.floats(batch, height, width, 32), b.weights(3, 3, 16, 48), (1, 1), (1, 1), [(1, 1)] * 2, 2),
                b.conv(steps, weights(b, "uint8", 3, 3, 7, 16), (1, 2), (1, 1), [(1, 1)] * 2),
            ]

        return case

    shapes = [(1 + n % 2, (1, 2, 5, 18, 7)[at % 5], n) for at, n in enumerate(LENGTHS[:-1])] + [(1, 131, 9)]
    assert names(check(context_on, sized, shapes, seed)).count("strips") == 5


@pytest.mark.parametrize("seed", SEEDS)
def test_strips_along_one_axis(context_on, seed):
    def sized(extent):
        batch, length = extent(), extent()
        return lambda b: [
            b.conv(b.floats(batch, length, 32), b.weights(7, 32, 32), (1,), (12,), [(36, 36)]),
            b.conv(b.floats(batch, length, 5), b.weights(4, 5, 1), (3,), (1,), [(3, 0)]),
            b.conv(b.transpose(b.floats(batch, 6, length), (0, 2, 1)), b.weights(3, 6, 50), (1,), (2,), [(2, 2)]),
        ]

    assert names(check(context_on, sized, [(1 + n % 3 // 2, n) for n in LENGTHS], seed)) == ["strips"] * 3


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_windows_on_lines_of_any_width(context_on, seed):
    def sized(extent):
        height, width = extent(), extent()

        def case(b):
            x, planar = b.floats(1, height, width, 20), b.transpose(b.floats(1, 4, height, width), (0, 2, 3, 1))
            return [
                b.conv(x, b.weights(3, 3, 1, 20), (1, 1), (1, 1), [(1, 1)] * 2, 20),
                b.conv(planar, b.weights(2, 5, 1, 8), (2, 3), (1, 2), [(1, 0), (7 + width % 2, 9)], 4),
                b.conv(b.floats(height, width, 8), b.weights(13, 1, 8), (2,), (1,), [(12, 0)], 8),
                b.pool(x, "max", (2, 2), (1, 2), (1, 1), [(0, 1), (0, 1)]),
            ]

        return case

    shapes = [((1, 2, 5)[at % 3], n) for at, n in enumerate([*LENGTHS[:20], 15, 16, 17, 257])]
    assert names(check(context_on, sized, shapes, seed)) == ["window"] * 4


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_powers_that_wait_in_an_output(context_on, seed):
    def sized(extent):
        rows, length = extent(), extent()

        def case(b):
            x = b.floats(rows, 3, length)
            powers = b.apply("exp", b.sub(x, b.reduce(x, "max", [2])))
            shares = b.div(powers, b.reduce(powers, "sum", [2]))
            return [
                b.softmax(b.floats(rows, 300), -1),
                b.softmax(b.floats(rows, length, 8), 1),
                b.transpose(shares, (1, 0, 2)),
                b.add(powers, b.reduce(b.mul(shares, x), "sum", [2])),
            ]

        return case

    check(context_on, sized, [(1 + n % 3, n) for n in LENGTHS], seed)


def test_tensors_large_enough_to_be_prefetched(context_on):
    def sized(extent):
        height, width = extent(), extent()

        def case(b):
            x = b.floats(1, 4 * height, 4 * width, 64)
            y = b.conv(x, b.weights(3, 3, 1, 64), (1, 1), (1, 1), [(1, 1)] * 2, 64)
            wide = b.matmul(b.mul(y, b.floats(1, 1, 1, 64)), b.weights(64, 1100))
            return [b.add(b.matmul(wide, b.weights(1100, 64)), x)]

        return case

    scheduled = check(context_on, sized, [(2, 3), (5, 9), (3, 2)])
    is_able = Fixture(context_on("cpu"), Configuration("cpu")).target.clang
    assert {"__builtin_prefetch" in each.code.body for each in scheduled} == {is_able}


def test_winograd_on_pictures_of_any_size(context_on):
    def sized(extent):
        height, width = extent(), extent()
        return lambda b: b.conv(
            b.floats(2, height, width, 32), b.weights(3, 3, 32, 40), (1, 1), (1, 1), [(1, 1), (2, 0)]
        )

    scheduled = check(context_on, sized, [(n, (4, 1, 13, 7, 2)[n % 5]) for n in LENGTHS[:20]])
    assert any(each.schedule.name == "tile-transform" for each in scheduled)


@pytest.mark.parametrize(("window", "filters"), [((3, 3), 1), ((7,), 1), ((1, 4), 3)])
def test_few_filters_on_lines_of_any_length(context_on, window, filters):
    def sized(extent):
        shape, ones = (2, *[3] * (len(window) - 1), extent(), 5), [1] * len(window)
        pads = [(size // 2, size - 1 - size // 2) for size in window]
        return lambda b: b.conv(b.floats(*shape), b.weights(*window, 5, filters), ones, ones, pads)

    scheduled = check(context_on, sized, [(n,) for n in (200, *LENGTHS[:20])])
    packed = [panels.columns for each in scheduled for panels in each.code.packings.values()]
    assert max(packed) > filters or Fixture(context_on("cpu"), Configuration("cpu")).target.lanes < 2 * filters


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_maps_over_rows_of_any_length(context_on, seed):
    def sized(extent):
        rows, length = extent(), extent()
        return lambda b: [
            b.add(b.floats(3, rows, length), b.floats(3, 1, length)),
            b.mul(b.floats(rows, length, 1), b.floats(rows, 1, 1)),
            b.transpose(b.floats(rows, length, 5), (0, 2, 1)),
            b.pad(b.floats(rows, length), [(1, 0), (3, 2)]),
            b.concat([b.floats(rows, length), b.floats(rows, 9)], 1),
            b.cast(b.broadcast(b.arange(length, 1, 2), (rows, length)), np.float32),
        ]

    check(context_on, sized, [((1, 2, 67)[at % 3], n) for at, n in enumerate([*LENGTHS, 9001, 4096])], seed)


def test_a_convolution_copies_joined_channels_from_their_parts(context_on):
    def sized(extent):
        height, width = extent(), extent()

        def build(b):
            for parts, window in (((24, 24), 3), ((16, 32, 16), 2), ((96, 48), 3)):
                x = b.concat([b.floats(2, height, width, channels) for channels in parts], 3)
                yield b.conv(x, b.weights(window, window, sum(parts), 9), (2, 1), (1, 1), [(1, 1)] * 2)

        return lambda b: list(build(b))

    assert sorted(names(check(context_on, sized, [(5, 7), (1, 1), (4, 70), (9, 2)]))) == ["blocked", "strips", "strips"]


def test_a_large_picture_is_reduced_by_lines(context_on):
    def sized(extent):
        height, width = extent(), extent()

        def build(b):
            x = b.floats(2, 16 * height, 16 * width, 24)
            return [compose.standardize(b, x, [1, 2], 1e-5), b.reduce(x, "max", [0, 1, 2])]

        return build

    scheduled = check(context_on, sized, [(5, 7), (1, 1), (2, 9)])
    assert names(scheduled).count("reduction") == 6
