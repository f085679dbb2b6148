"""The CPU family on Arm: its results under emulation, and its innermost loops in Clang's assembly."""

import os
import subprocess
from pathlib import Path

import neon
import pytest
from core.harness import GraphBuilder, compiler_for
from drivers import launcher

from clinfer.diagnosis.cases import conv, matmul, quantized

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[1]


def test_dot_products_are_found_and_right():
    settings = {"QEMU_CPU": "max,sve=off,pauth=off", "PYTHONPATH": f"{TESTS.parent / 'src'}:{TESTS}"}
    command = [launcher("arm64-python"), TESTS / "drivers" / "arm_products.py"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=900)
    assert done.stdout.splitlines() == ["sdot smmla", "sdot", "", "bfdot"], done.stderr


@pytest.mark.parametrize("cpu", neon.CPUS)
def test_tiles_multiply_by_lane_and_do_not_spill(cpu):
    b, compiler = GraphBuilder(), compiler_for(neon.CPUS[cpu])
    cases = [matmul((196, 256), (256, 96)), conv((1, 28, 28, 24), (3, 3), 48), quantized((196, 256), (256, 96))]
    kernels = compiler.partition(b.graph([case(b) for case in cases])).each_kernel()
    loops = neon.inner_loops((each.code for each in compiler.schedule(kernels)), neon.CPUS[cpu])
    assert len(loops) == 3 and all(each.by_lane == each.products >= 12 and not each.spills for each in loops)
