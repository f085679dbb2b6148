"""Random products with each of Arm's dot products. The tests run this under emulation, and it prints those it used."""

import dataclasses
import re

import numpy as np
from core.random_products import convolution, grouped, operand, two_products, weights

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.options import Options
from clinfer.diagnosis.fixture import Configuration, Fixture
from clinfer.opencl import Context


def bytes_(b):
    chance = np.random.default_rng(3)
    deep = b.matmul(operand(b, "int8", 7, 1700), weights(b, "rectified", 1700, 13))
    by_lanes = b.matmul(operand(b, "int8", 5, 48), weights(b, "rectified", 48, 16))
    return [deep, by_lanes, *(make(b, chance, "rectified") for make in (convolution, two_products, grouped))]


def mixed(b):
    return [b.matmul(operand(b, kind, 9, 48), weights(b, kind, 48, 21)) for kind in ("float", "int8")]


def whole_numbers(b):
    """bfloat16 holds them exactly."""
    return b.matmul(b.cast(b.integers(-99, 99, 9, 24), "f4"), b.constant(b.random.integers(-99, 99, (24, 19)), "f4"))


with Context("cpu", cache=None) as context:
    for case, count in ((bytes_, 2), (bytes_, 1), (mixed, 0), (whole_numbers, 0)):
        fixture = Fixture(context, Configuration("cpu"))
        fixture.target = dataclasses.replace(fixture.target, byte_dots=fixture.target.byte_dots[:count])
        fixture.engine.compiler.options = Options(parse_backends(["fused"]), bfloat16=case is whole_numbers)
        sources = (each.code.source for each in fixture.check(case).scheduled.values())
        print(*sorted(set(re.findall("sdot|smmla|bfdot", "".join(sources)))))
