"""Spreads cases over the families, back ends and precisions, for the rig that `clinfer selftest` uses too."""

import numpy as np
import pytest

from clinfer.diagnosis.rig import Rig, Way
from clinfer.diagnosis.sketch import Sketch
from clinfer.kernels import Target

__all__ = ["SINGLE", "TARGETS", "WAYS", "Rig", "Sketch", "Way", "assert_close", "matrix"]

WAYS = [
    Way("cpu"),
    Way("desktop"),
    Way("mobile", "layered"),
    Way("cpu", "layered", "fp16"),
    Way("desktop", "fused", "fp16"),
    Way("mobile", "fused", "fp16"),
    Way("nvidia"),
    Way("nvidia", "fused", "fp16"),
]
SINGLE = [way for way in WAYS if way.precision == "fp32"]
TARGETS = [
    Target("cpu", 4, 256, 1 << 18, 8),
    Target("desktop", 20, 256, 1 << 15, 4),
    Target("mobile", 4, 64, 1 << 14, 4),
]
"""For tests that write kernels and run none."""


def matrix(cases, ways=WAYS, quick=1, slow=1):
    """Parametrises `rig` and `case`. A GPU takes every case in every way.

    A compile on the CPU driver is slow, so there the cases take the ways in rotation: `quick` each, and `slow` more.
    """
    portable = [way for way in ways if way.family != "nvidia"]
    rows = []
    for number, (name, case) in enumerate(cases.items()):
        for turn in range(min(quick + slow, len(portable))):
            way, marks = portable[(number + turn) % len(portable)], [pytest.mark.slow] * (turn >= quick)
            rows.append(pytest.param(("cpu", way), case, id=f"{name}-on_cpu-{way}", marks=marks))
        rows += [pytest.param(("gpu", way), case, id=f"{name}-on_gpu-{way}", marks=pytest.mark.gpu) for way in ways]
    return pytest.mark.parametrize(("rig", "case"), rows, indirect=["rig"])


def assert_close(got, wanted, tolerance, name=""):
    """Element by element, against the size of a typical one. NaN and infinity must be where NumPy has them."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted, err_msg=name)
        return
    finite = np.abs(wanted[np.isfinite(wanted)].astype(float))
    typical = finite.mean() if finite.size else 0
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * typical, err_msg=name)
