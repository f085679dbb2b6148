"""The `nvidia` family goes through Clang and ptxas, so that it cannot break unseen where there is no GPU."""

import re
import subprocess
from importlib import metadata

import pytest
from checked.test_under_oclgrind import templates
from clinfer.runtime.blueprint import draw_up
from core.harness import GraphBuilder

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.options import Options
from clinfer.compiler.scheduling import Scheduler
from clinfer.diagnosis.cases import CASES, REPRESENTATIVE
from clinfer.diagnosis.fixture import wandering
from clinfer.diagnosis.series import VARYING, in_many_shapes, network
from clinfer.kernels import Target, generate
from clinfer.kernels.chains import Link, Resident

pytestmark = pytest.mark.slow

TARGETS = {
    "sm_80": Target("nvidia", 108, 512, 48 << 10, 4, doubles=True),
    "sm_90": Target("nvidia", 132, 512, 200 << 10, 4, doubles=True),
}
OF_OTHER_FAMILIES = {"blocked", "blocked-attention", "direct", "strips"}
CLANG = (
    "clang-15 -x cl -cl-std=CL1.2 -target nvptx64-nvidia-nvcl -march=sm_80 -O1 -Dnative_exp=exp -w -S -o - - "
    "-Xclang -target-feature -Xclang +ptx75 -Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/nvptx64--nvidiacl.bc"
)
"""Debian's clang-15 and libclc-15, which has no `native_exp` for this target. PTX for sm_80 serves later GPUs too."""


@pytest.fixture
def assemble(tmp_path):
    """Gives a function that compiles OpenCL C to machine code, and returns the PTX."""
    ptxas = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")

    def run(*command, source=None):
        ended = subprocess.run(command, input=source, capture_output=True, text=True, cwd=tmp_path)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def assemble(source, architecture):
        ptx = run(*CLANG.split(), source=source)
        (tmp_path / "kernel.ptx").write_text(ptx)
        # This ptxas links no more than 48 KiB of local memory, though Hopper's driver does.
        run(ptxas, f"-arch={architecture}", *["--compile-only"] * (architecture == "sm_90"), "kernel.ptx")
        return ptx

    return assemble


def kernels(cases, target, half):
    """Each computation with its default schedule and code. Later cases generalise earlier ones, as shapes do."""
    scheduler = Scheduler(target, lambda *_: None)
    for case in cases:
        builder = GraphBuilder(half)
        blueprint = draw_up(builder.graph(case(builder)), Options(parse_backends(["fused"]), half), target)
        work = list(blueprint.work.values())
        scheduled = scheduler.schedule(work)
    return list(zip((each.computation for each in work), scheduled, strict=True))


@pytest.mark.parametrize("architecture", TARGETS)
def test_every_template(assemble, architecture):
    target, choose, names, ptx = TARGETS[architecture], wandering(0), set(), ""
    for half in (False, True):
        for case in (*REPRESENTATIVE.values(), CASES["attention_plain"], CASES["conv_stem"], CASES["matmul_large"]):
            for computation, default in kernels([case], target, half):
                other = generate(computation, choose(computation, default.schedule, target), target)
                ptx += assemble((default.code if architecture == "sm_90" else other).source, architecture)
                names.add(default.schedule.name)
    assert names == templates() - OF_OTHER_FAMILIES
    assert {"cp.async", "ldmatrix", "mma.sync", "shfl.sync"} <= set(re.findall(r"ldmatrix|\w+\.a?sync", ptx))


@pytest.mark.parametrize("name", ["conv", "matmul", "attention"])
def test_varying_extents(assemble, name):
    for half in (False, True):
        found = kernels(in_many_shapes(VARYING[name], 3), TARGETS["sm_90"], half)
        assert any(each.code.scalars for _, each in found)
        for _, each in found:
            assemble(each.code.source, "sm_90")


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
def test_a_chain(assemble, half):
    chain = Resident(TARGETS["sm_90"])
    codes = [
        each.code for _, each in kernels([network], chain.target, half) if chain.takes(each.schedule, each.code, 0, 0)
    ]
    assert len(codes) >= 8
    links = [Link(code, number, [0] * len(code.operands)) for number, code in enumerate(codes, 1)]
    assert "ld.acquire.gpu" in assemble(chain.source(links), "sm_90")


def test_a_wrong_instruction_is_noticed(assemble):
    with pytest.raises(AssertionError, match="ptxas"):
        assemble('__kernel void k() { __asm__ volatile("no.such.instruction;"); }', "sm_80")
