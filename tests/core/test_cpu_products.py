"""Random convolutions and matrix products on the CPU family: in strips, in place, and in pairs or fours of integers."""

import dataclasses

import numpy as np
import pytest
from core.harness import Configuration, Fixture
from core.random_products import convolution, grouped, operand, two_products, weights

from clinfer.diagnosis.fixture import wandering

PRODUCTS_A_GRAPH = 8


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_random_products(context_on, seed):
    fixture, chance = Fixture(context_on("cpu"), Configuration("cpu")), np.random.default_rng(seed)
    if seed % 3:  # As older CPUs have it.
        older = "vpmaddwd" if fixture.target.pair_product and seed % 3 == 1 else ""
        fixture.target = dataclasses.replace(
            fixture.target, lanes=8 if older else 4, pair_product=older, asks_for_avx512=False
        )

    def case(b):
        makers = [convolution, convolution, two_products, grouped] * (PRODUCTS_A_GRAPH // 4)
        return [make(b, chance, str(chance.choice(["float", "float", "int8", "uint8"]))) for make in makers]

    plan = fixture.check(case, choose=wandering(seed, 2) if seed % 2 else None)
    assert {"strips", "blocked"} <= {each.schedule.name for each in plan.scheduled.values()}
    if fixture.target.pair_product:
        assert any(fixture.target.pair_product in each.code.source for each in plan.scheduled.values())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_unsigned_by_signed_bytes(context_on, seed):
    fixture, chance = Fixture(context_on("cpu"), Configuration("cpu")), np.random.default_rng(seed)

    def case(b):
        return [make(b, chance, "rectified") for make in (convolution, two_products, grouped) * 3]

    plan = fixture.check(case, choose=wandering(seed, 2) if seed % 2 else None)
    assert any("vpdpbusd" in each.code.source for each in plan.scheduled.values()) == fixture.target.byte_product


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_zero_points_are_taken_out_of_products(context_on, kind):
    def case(b):
        wide = b.cast(b.integers(0, 127, 2, 5, 6, 11, dtype=kind), np.int32)
        fed_zero = b.cast(b.integers(1, 127, dtype=kind), np.int32)
        lefts = [operand(b, kind, 2, 5, 6, 11), b.add(wide, 7), b.sub(wide, fed_zero), wide]
        return [
            *(b.matmul(x, weights(b, "rectified", 1, 5, 11, 20)) for x in lefts),
            *(b.conv(x, weights(b, "rectified", 2, 3, 11, 16), (1, 2), (1, 1), [(0, 0)] * 2) for x in lefts),
            b.matmul(b.reshape(b.transpose(lefts[0], (0, 3, 1, 2)), (22, 30)), weights(b, "rectified", 30, 17)),
        ]

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    products = [each.code.source for each in fixture.check(case).scheduled.values() if each.schedule.name != "map"]
    assert {"vpdpbusd" in source for source in products} == {fixture.target.byte_product}


@pytest.mark.parametrize("reach", [64, 65])
def test_avx2_multiplies_bytes_only_where_pairs_cannot_saturate(context_on, reach):
    def case(b):
        x = b.cast(b.feed(np.where(b.random.random((1, 6, 7, 10)) < 0.9, 255, 3), np.uint8), np.int32)
        factors = b.constant(b.random.choice([-reach, reach], (3, 3, 10, 20)), np.int32)
        return b.conv(b.sub(x, 200), factors, (1, 1), (1, 1), [(1, 1)] * 2)

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    if fixture.target.pair_product:
        fixture.target = dataclasses.replace(fixture.target, lanes=8, pair_product="vpmaddwd", asks_for_avx512=False)
    in_bytes = any("vpmaddubsw" in each.code.source for each in fixture.check(case).scheduled.values())
    assert in_bytes == (reach == 64 and bool(fixture.target.pair_product))


@pytest.mark.parametrize(("channels", "by_winograd"), [(114, True), (115, False)])
def test_integer_winograd_is_exact_up_to_the_largest_sums_that_it_takes(context_on, channels, by_winograd):
    def case(b):
        steps, factors = (
            b.random.integers(0, 256, (1, 13, 14, channels)),
            b.random.integers(-128, 128, (3, 3, channels, 64)),
        )
        steps[:, :5, :5], factors[..., 0], factors[..., 1] = 255, -128, 127
        x = b.sub(b.cast(b.feed(steps - 128, np.int8), np.int32), -128)
        return b.conv(x, b.constant(factors, np.int32), (1, 1), (1, 1), [(1, 1), (0, 2)])

    fixture = Fixture(context_on("cpu"), Configuration("cpu", "fused", "fp16"))
    if fixture.target.byte_product:
        fixture.target = dataclasses.replace(fixture.target, lanes=8, pair_product="vpmaddwd", asks_for_avx512=False)
    assert any(group.anchor.op == "matmul" for group in fixture.check(case).scheduled) == by_winograd


def test_weights_that_two_products_share_suit_both(context_on):
    def case(b):
        first, second = weights(b, "rectified", 12, 16), weights(b, "rectified", 12, 16)
        order = [("rectified", first), ("int8", first), ("int8", second), ("rectified", second)]
        return [b.matmul(operand(b, kind, 5, 12), shared) for kind, shared in order]

    Fixture(context_on("cpu"), Configuration("cpu")).check(case)


def test_narrow_groups_are_merged_and_taken_in_strips(context_on):
    fixture, chance = Fixture(context_on("cpu"), Configuration("cpu")), np.random.default_rng(0)
    fixture.check(lambda b: [grouped(b, chance, "float") for _ in range(PRODUCTS_A_GRAPH)])
    plan = fixture.check(
        lambda b: b.conv(b.floats(1, 9, 9, 64), b.weights(3, 3, 2, 64), (1, 1), (1, 1), [(1, 1)] * 2, 32)
    )
    ((group, scheduled),) = plan.scheduled.items()
    assert (group.anchor.attrs["groups"], scheduled.schedule.name) == (64 // fixture.target.lanes, "strips")


def test_operands_beyond_16_bits_are_not_paired(context_on):
    def case(b):
        extremes = b.cast(b.feed(np.full((4, 6), -(2**15)), np.int16), np.int32)
        small, large = (b.constant(b.random.integers(-limit, limit, (6, 16)), np.int32) for limit in (99, 99_999))
        return [
            b.matmul(b.sub(0, extremes), small),
            b.matmul(extremes, small),
            b.matmul(operand(b, "int8", 4, 6), large),
        ]

    Fixture(context_on("cpu"), Configuration("cpu")).check(case)


def test_few_pixels_are_shared_out_by_channels(context_on):
    def case(b):
        sizes, pads = [(3, 3, 83), (2, 5, 112), (1, 1, 9)], [(1, 1)] * 2
        return [
            b.conv(b.floats(1, *size), b.weights(3, 3, 1, size[2]), (1, 1), (1, 1), pads, size[2]) for size in sizes
        ]

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    fixture.target = dataclasses.replace(fixture.target, compute_units=4, chains=False)
    assert max(each.code.groups for each in fixture.check(case).scheduled.values()) >= 4


@pytest.mark.parametrize("older", [False, True])
def test_depthwise_sums_of_bytes(context_on, older):
    def case(b):
        kinds = [("int8", 24), ("uint8", 19), ("rectified", 8), ("int8", 5)]
        pads = [(1, 1)] * 2
        return [b.conv(operand(b, x, 1, 5, 9, n), weights(b, x, 3, 3, 1, n), (1, 1), (1, 1), pads, n) for x, n in kinds]

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    if older and fixture.target.pair_product:
        fixture.target = dataclasses.replace(fixture.target, lanes=8, pair_product="vpmaddwd", asks_for_avx512=False)
    assert any(fixture.target.pair_product in each.code.source for each in fixture.check(case).scheduled.values())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_winograd_with_any_padding_and_a_residual(context_on, seed):
    chance = np.random.default_rng(seed)

    def layer(b):
        (height, width), (channels, filters) = chance.integers(14, 23, 2).tolist(), chance.integers(32, 50, 2).tolist()
        x, pads = b.floats(seed % 2 + 1, height, width, channels), chance.integers(0, 4, (2, 2)).tolist()
        y = b.conv(b.mul(x, b.weights(channels)), b.weights(3, 3, channels, filters), (1, 1), (1, 1), pads)
        return b.add(y, b.floats(*y.shape))

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    plan = fixture.check(lambda b: [layer(b), layer(b)], 1e-4, wandering(seed, 2) if seed % 2 else None)
    assert sum(each.schedule.name == "tile-transform" for each in plan.scheduled.values()) == 4


@pytest.mark.parametrize(("rows", "columns"), [(29, 7), (64, 48), (101, 75)])
def test_short_sums_are_finished_in_registers(context_on, rows, columns):
    def case(b):
        y = b.add(b.matmul(b.floats(rows, 24), b.weights(24, columns)), b.weights(columns))
        return b.apply("max", b.add(y, b.floats(rows, columns)), 0)

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    (only,) = fixture.check(case, choose=wandering(rows, 2)).scheduled.values()
    assert ("held[" in only.code.body) == (fixture.target.lanes >= 8)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_tiles_are_transformed_as_numpy_does_it(context_on, dtype):
    def case(b):
        matrices = ((1, 0, -2), (0, 3, 1)), ((2, 1), (-1, 1), (0, 1))
        x = b.feed(b.random.integers(-99, 99, (2, 7, 9, 21)), dtype)
        return b.node("transform_tiles", [x], matrices=matrices, stride=2, before=(1, 2), size=(9, 17))

    Fixture(context_on("cpu"), Configuration("cpu")).check(case)
