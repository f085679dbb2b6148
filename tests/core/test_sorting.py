"""Sorting on the CPU family, where a heap holds only so many elements at a time."""

import numpy as np
import pytest
from core.harness import Configuration, Fixture


@pytest.mark.parametrize("descending", [False, True])
def test_more_elements_than_the_heap_holds(context_on, descending):
    def case(b):
        values = b.random.integers(-40, 40, (3, 300)).astype("f4")
        values[:, b.random.integers(0, 300, 70)] = np.nan
        lines = [b.feed(values), b.feed(np.sort(values)), b.integers(0, 2, 3, 300, dtype="i8")]
        return [b.argsort(x, 1, count, descending) for x in lines for count in (1, 64, 65, 300)]

    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    fixture.limit(local_memory=64 * 16)
    fixture.check(case)


def test_scans_and_sorts_stay_in_the_chain(context_on):
    fixture = Fixture(context_on("cpu"), Configuration("cpu"))
    compilation = fixture.check(lambda b: b.argsort(b.scan(b.integers(-9, 9, 70, 20), "sum", 0), 1, 5, True))
    assert len(compilation.executable.commands) == (1 if fixture.target.chains else 2)
