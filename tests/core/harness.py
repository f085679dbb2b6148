"""Spreads cases over the families, back ends and precisions, for the fixture that `clinfer selftest` uses too."""

import numpy as np
import pytest

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.compiler import Compiler
from clinfer.compiler.options import Options
from clinfer.diagnosis.fixture import Configuration, Fixture
from clinfer.diagnosis.graph_builder import GraphBuilder
from clinfer.formats import load_model
from clinfer.kernels import Target

__all__ = ["CONFIGURATIONS", "SINGLE", "TARGETS", "Configuration", "Fixture", "GraphBuilder", "assert_close", "matrix"]

CONFIGURATIONS = [
    Configuration("cpu"),
    Configuration("desktop"),
    Configuration("mobile", "layered"),
    Configuration("cpu", "layered", "fp16"),
    Configuration("desktop", "fused", "fp16"),
    Configuration("mobile", "fused", "fp16"),
    Configuration("nvidia"),
    Configuration("nvidia", "fused", "fp16"),
]
SINGLE = [configuration for configuration in CONFIGURATIONS if configuration.precision == "fp32"]
TARGETS = [
    Target("cpu", 4, 256, 1 << 18, 8),
    Target("desktop", 20, 256, 1 << 15, 4),
    Target("mobile", 4, 64, 1 << 14, 4),
]
"""For tests that write kernels and run none."""


def matrix(cases, configurations=CONFIGURATIONS, quick=1, slow=1):
    """Parametrises `fixture` and `case`. A GPU takes every case in every configuration.

    A compile on the CPU driver is slow, so there the cases take them in rotation: `quick` each, and `slow` more.
    """
    portable = [configuration for configuration in configurations if configuration.family != "nvidia"]
    rows = []
    for number, (name, case) in enumerate(cases.items()):
        for turn in range(min(quick + slow, len(portable))):
            configuration, marks = portable[(number + turn) % len(portable)], [pytest.mark.slow] * (turn >= quick)
            rows.append(pytest.param(("cpu", configuration), case, id=f"{name}-on_cpu-{configuration}", marks=marks))
        rows += [
            pytest.param(("gpu", configuration), case, id=f"{name}-on_gpu-{configuration}", marks=pytest.mark.gpu)
            for configuration in configurations
        ]
    return pytest.mark.parametrize(("fixture", "case"), rows, indirect=["fixture"])


def compiler_for(target, half=False, backend="fused"):
    """It needs no device."""
    return Compiler(Options(parse_backends([backend]), half), target)


def traced(model, feeds):
    """The graph of a model that is one stage, with plain numbers for extents."""
    compiler = compiler_for(None)
    stage = compiler.compile(compiler.entry_point(load_model(model, None)), feeds).stage
    assert stage.rest is None
    return stage.graph


def computations(graph, target, half=False):
    """Those of the graph's kernels, in order."""
    return [each.computation for each in compiler_for(target, half).partition(graph).each_kernel()]


def assert_matches(got, wanted, tolerance, note=""):
    """Each output, against the size of its largest element."""
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype), f"{note} {name}"
        scale = max(np.abs(array[np.isfinite(array)]).max(initial=0), 1)
        np.testing.assert_allclose(got[name], array, rtol=0, atol=tolerance * scale, err_msg=f"{note} {name}")


def assert_close(got, wanted, tolerance, name=""):
    """Element by element, against the size of a typical one. NaN and infinity must be where NumPy has them."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted, err_msg=name)
        return
    finite = np.abs(wanted[np.isfinite(wanted)].astype(float))
    typical = finite.mean() if finite.size else 0
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * typical, err_msg=name)
