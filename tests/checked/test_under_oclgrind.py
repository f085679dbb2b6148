"""Every portable template runs in Oclgrind with no invalid access, no race and no use of an uninitialised value."""

import dataclasses
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checked.small_cases import SMALL, SWEPT, thresholds_for
from core.harness import TARGETS, computations

from clinfer.diagnosis.cases import CASES, REPRESENTATIVE
from clinfer.diagnosis.graph_builder import GraphBuilder
from clinfer.kernels import Schedule, template_for
from clinfer.targets.matrix_units import XMX_8

WITH_INSTRUCTIONS = [dataclasses.replace(TARGETS[1], block_reads="offered", matrix_unit=XMX_8)]
ONLY_ON_HOPPER = {"warp-group", "byte-warp-group", "warp-group-attention", "fed-tiled"}
ONLY_ON_NVIDIA = {"tensor", "tensor-attention", "tensor-row", *ONLY_ON_HOPPER}
# Oclgrind cannot run all that the optimiser makes. It must never stop reporting, or later faults would pass.
CHECKS = "--data-races --uninitialized --build-options -cl-opt-disable --num-threads 1 --max-errors 1000000"
SHARES = ["desktop-fused-fp32", "desktop-fused-fp16", "mobile-fused", "not desktop-fused and not mobile-fused"]


def templates(base=Schedule):
    """The names of all that exist."""
    below = (templates(each) for each in base.__subclasses__())
    return {vars(base)["name"]}.union(*below) if "name" in vars(base) else set().union(*below)


def reached_by(cases):
    names = set()
    for case, half in itertools.product(cases, (False, True)):
        builder = GraphBuilder(half)
        graph = builder.graph(case(builder))
        for target in (*TARGETS, *WITH_INSTRUCTIONS):
            names |= {template_for(each, target).name for each in computations(graph, target, half)}
    return names


def test_the_simulated_cases_reach_every_template():
    reached = set()
    for name in SWEPT:
        with thresholds_for(name):
            reached |= reached_by([SMALL[name]])
    assert reached == templates() - ONLY_ON_NVIDIA


def test_the_selftest_reaches_every_template():
    assert reached_by(CASES[name] for name in REPRESENTATIVE) == templates() - ONLY_ON_NVIDIA


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.parametrize("share", SHARES)
def test_no_report(share):
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "--show-capture=no",
        "--maxfail=5",
    ]
    inner += [str(Path(__file__).with_name("simulated.py")), "-k", share]
    ended = subprocess.run(["oclgrind", *CHECKS.split(), *inner], capture_output=True, text=True, timeout=3000)
    print(ended.stdout[-6000:])
    assert ended.returncode == 0, ended.stderr[-2000:]
