"""Every template against NumPy: by its default schedule, by others, and within the limits of small devices."""

import re

import pytest
from core.harness import matrix

from clinfer.diagnosis.cases import ATTENTIONS, CASES, PRODUCTS, REPRESENTATIVE
from clinfer.diagnosis.fixture import wandering

DEMANDING = "conv_deep matmul_large matmul_float64 attention_square_mask attention_wide softmax sum_of_columns"


def some(names):
    return {name: CASES[name] for name in names.split()}


@matrix(PRODUCTS | ATTENTIONS)
def test_contraction(fixture, case):
    fixture.check(case)


@matrix({name: case for name, case in CASES.items() if name not in PRODUCTS | ATTENTIONS})
def test_other_template(fixture, case):
    fixture.check(case)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@matrix(REPRESENTATIVE, quick=1, slow=1)
def test_other_schedules(fixture, case, seed):
    for each in fixture.check(case, choose=wandering(seed)).scheduled.values():
        assert type(each.schedule).parse(str(each.schedule)) == each.schedule


@pytest.mark.parametrize("items", [64, pytest.param(256, marks=pytest.mark.slow)])
@matrix(some(DEMANDING))
def test_small_device(fixture, case, items):
    fixture.limit(max_group_size=items, local_memory=16 << 10)
    for each in fixture.check(case).scheduled.values():
        assert each.schedule.items <= items
        arrays = re.findall(r"__local (float|double)(\d*) \w+\[(\d+)\]", each.code.source)
        assert sum((4 + 4 * (kind == "double")) * int(lanes or 1) * int(n) for kind, lanes, n in arrays) <= 16 << 10
