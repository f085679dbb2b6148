"""Every template against NumPy: by its default schedule, by others, and within the limits of small devices."""

import random
import re

import pytest
from core.harness import matrix
from core.kernel_cases import ATTENTIONS, CASES, PRODUCTS

TUNABLE = (
    "conv_3x3 conv_grouped conv_deep matmul_odd matmul_batched depthwise_3x3 max_pool attention_odd "
    "attention_key_mask layer_norm sum_of_columns scatter_sum concat_uneven"
)
DEMANDING = "conv_deep matmul_large matmul_float64 attention_square_mask attention_wide softmax sum_of_columns"


def some(names):
    return {name: CASES[name] for name in names.split()}


@matrix(PRODUCTS | ATTENTIONS)
def test_contraction(rig, case):
    rig.check(case)


@matrix({name: case for name, case in CASES.items() if name not in PRODUCTS | ATTENTIONS})
def test_other_template(rig, case):
    rig.check(case)


def wandering(seed):
    """Schedules that the tuner could reach: a few random steps from the default."""
    chance = random.Random(seed)

    def choose(computation, schedule, target):
        for _ in range(4):
            nearby = [each for each in schedule.alternatives(computation, target) if each.fits(computation, target)]
            schedule = chance.choice(nearby or [schedule])
        assert type(schedule).parse(str(schedule)) == schedule
        return schedule

    return choose


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@matrix(some(TUNABLE), quick=1, slow=1)
def test_other_schedules(rig, case, seed):
    rig.check(case, choose=wandering(seed))


@pytest.mark.parametrize("items", [64, pytest.param(256, marks=pytest.mark.slow)])
@matrix(some(DEMANDING))
def test_small_device(rig, case, items):
    rig.limit(max_group_size=items, local_memory=16 << 10)
    for each in rig.check(case).scheduled.values():
        assert each.schedule.items <= items
        arrays = re.findall(r"__local (float|double)(\d*) \w+\[(\d+)\]", each.code.source)
        assert sum((4 + 4 * (kind == "double")) * int(lanes or 1) * int(n) for kind, lanes, n in arrays) <= 16 << 10
