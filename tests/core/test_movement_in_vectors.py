"""Transposes that a CPU turns in registers, and padding that it reads in whole vectors away from the edges."""

import numpy as np
import pytest
from core.harness import Configuration, Fixture, GraphBuilder

from clinfer.diagnosis.cases import MAPS


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_transposes_alone_and_among_other_steps(context_on, precision):
    chance = np.random.default_rng(0)

    def build(b):
        results = []
        for dtype in ("f4", "f4", "f4", "f4", "i1", "u2", "i4", "i8", "bool"):
            shape = chance.choice([1, 3, 4, 8, 12, 16, 32], 4).tolist()
            shape[3], shape[chance.integers(3)] = chance.choice([4, 8, 16, 24, 48], 2).tolist()
            x = b.feed(chance.integers(-99, 99, shape) * (chance.random(shape) < 0.5), dtype)
            results.append(b.transpose(x, (*chance.permutation([0, 1, 3]).tolist(), 2)))
        x, y = b.floats(2, 35, 32), b.floats(2, 16, 32)
        turned = b.transpose(b.slice_axis(x, 1, 3, 35), (0, 2, 1))
        return [
            *results,
            b.add(b.mul(turned, b.weights(32)), b.floats(2, 32, 32)),
            b.sub(b.transpose(y, (0, 2, 1)), b.transpose(b.slice_axis(y, 2, None, None, -1), (0, 2, 1))),
            b.transpose(b.pad(y, [(0, 0), (4, 4), (8, 0)], 3), (0, 2, 1)),
            b.transpose(b.gather(x, b.integers(0, 35, 16), 1), (0, 2, 1)),
            b.transpose(b.concat([y, b.floats(2, 16, 32)], 1), (2, 0, 1)),
        ]

    Fixture(context_on("cpu"), Configuration("cpu", precision=precision)).check(build)


def test_a_transpose_is_read_in_squares(context_on):
    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    builder = GraphBuilder()
    fixture.run(builder.graph(MAPS["transpose_of_squares"](builder)), builder.feeds)
    assert all(".even" in each.kernel.source for each in fixture.executor.executable.dispatches())


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_of_long_rows(context_on, mode):
    cases = [(64, (1, 1)), (32, (16, 16)), (33, (40, 7)), (45, (0, 3)), (70, (5, 0))]

    def build(b):
        return [b.pad(b.floats(2, 3, length), [(0, 0), (2, 1), pads], 7, mode) for length, pads in cases]

    Fixture(context_on("cpu"), Configuration("cpu")).check(build)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_other_element_is_read_in_vectors(context_on, precision):
    def build(b):
        others = [b.integers(0, 99, 3, 2 * lanes, dtype=dtype) for lanes, dtype in ((4, "i8"), (8, "u1"), (16, "i4"))]
        return [b.slice_axis(x, 1, first, None, 2) for x in (b.floats(5, 96), *others) for first in (0, 1)]

    compilation = Fixture(context_on("cpu"), Configuration("cpu", precision=precision)).check(build)
    assert all(".even, " in each.code.source for each in compilation.scheduled.values())


@pytest.mark.parametrize("after", [(), (1,)])
def test_a_picture_is_enlarged_along_its_innermost_axis_first(context_on, after):
    def build(b):
        x = b.floats(2, 9, 20, *after)
        for axis, count in ((1, 23), (2, 48)):
            x = b.resample(x, b.random.integers(0, x.shape[axis], (count, 2)), b.random.random((count, 2)), axis)
        return x

    compilation = Fixture(context_on("cpu"), Configuration("cpu")).check(build)
    assert [group.anchor.shape[1:3] for group in compilation.scheduled] == [(9, 48), (23, 48)]
