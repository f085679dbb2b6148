"""A short form of benchmarks/endurance.py."""

import sys
from contextlib import closing

import pytest
from endurance import Trials, endure, grown


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("trial", "count"),
    [
        ("runs", 3000),
        ("abandoned_streams", 20),
        *(
            pytest.param(trial, 40, marks=pytest.mark.slow)
            for trial in ("runs_with_new_shapes", "sessions_never_closed", "sessions_with_their_own_context")
        ),
    ],
)
def test_memory_stays_flat(open_session, trial, count):
    device = open_session.keywords["device"].device
    trials = Trials(device, open_session.keywords.get("chain_kernels", True))
    with closing(getattr(trials, trial)()) as steps:
        _, before, after = endure(device, steps, count, trials.check)
    # Other tests' processes may be using the GPU.
    assert grown(before._replace(driver_mb=None), after) == []
