"""The `nvidia` family goes through Clang and ptxas, so that it cannot break unseen where there is no GPU."""

import re
import subprocess
from importlib import metadata

import pytest
from checked.test_under_oclgrind import ONLY_ON_HOPPER, templates
from core.free_cases import ALL_FREE_CASES
from core.harness import GraphBuilder, compiler_for
from core.test_warp_groups import ATTENTIONS, PRODUCTS
from floors import H100

from clinfer.diagnosis.cases import CASES, REPRESENTATIVE, packed_product
from clinfer.diagnosis.fixture import wandering
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.diagnosis.series import network
from clinfer.kernels import Target, generate
from clinfer.kernels.chains import Link, PersistentKernel
from clinfer.retargeting import retargeted
from clinfer.targets.nvidia import INTEGER_DOT, SHUFFLES

pytestmark = pytest.mark.slow

TARGETS = {
    "sm_80": Target("nvidia", 108, 512, 48 << 10, 4, doubles=True, sub_groups=SHUFFLES, integer_dot=INTEGER_DOT),
    "sm_90a": H100,
}
OF_OTHER_FAMILIES = {
    "broadcast",
    "matrix",
    "blocked",
    "tile-transform",
    "blocked-attention",
    "direct",
    "direct-attention",
    "streamed",
    "streamed-attention",
    "strips",
}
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
        assert "C7510" not in ended.stdout + ended.stderr, "each wgmma would wait for the last"
        return ended.stdout

    def assemble(source, architecture):
        ptx = run(*CLANG.split(), source=source)
        if architecture == "sm_90a":
            ptx = re.sub(r"\.version .*\n.target sm_80", ".version 8.0\n.target sm_90", ptx)
            ptx = retargeted(ptx.encode()).decode()
        (tmp_path / "kernel.ptx").write_text(ptx)
        # This ptxas links no more than 48 KiB of local memory, though Hopper's driver does.
        run(ptxas, f"-arch={architecture}", *["--compile-only"] * (architecture == "sm_90a"), "kernel.ptx")
        return ptx

    return assemble


def kernels(case, target, half):
    """Each computation with its default schedule and code."""
    builder, compiler = GraphBuilder(half), compiler_for(target, half)
    fused = compiler.partition(builder.graph(case(builder))).each_kernel()
    return list(zip((each.computation for each in fused), compiler.schedule(fused), strict=True))


@pytest.mark.parametrize("architecture", TARGETS)
def test_every_template(assemble, architecture):
    target, choose, names, ptx = TARGETS[architecture], wandering(0), set(), ""
    others = "attention_plain", "conv_stem", "matmul_large", "packed_rows"
    large = PRODUCTS["bytes_3x3"], ATTENTIONS["key_mask"]
    for half in (False, True):
        for case in (*REPRESENTATIVE.values(), *map(CASES.get, others), *large, packed_product((1, 2048), 4096)):
            for computation, default in kernels(case, target, half):
                other = generate(computation, choose(computation, default.schedule, target), target)
                ptx += assemble((default.code if architecture == "sm_90a" else other).source, architecture)
                names.add(default.schedule.name)
    assert names == templates() - OF_OTHER_FAMILIES - (set() if target.warp_groups else ONLY_ON_HOPPER)
    assert ("wgmma.mma_async" in ptx) == target.warp_groups
    assert {"cp.async", "ldmatrix", "mma.sync", "shfl.sync"} <= set(re.findall(r"ldmatrix|\w+\.a?sync", ptx))


@pytest.mark.parametrize("name", ["conv", "matmul", "attention", "decoding", "self_attention"])
def test_free_extents(assemble, name):
    for half in (False, True):
        case = FreeCase(ALL_FREE_CASES[name], half)
        compilation = compiler_for(TARGETS["sm_90a"], half).compile(case.entry, case.at([4] * case.rank)[1])
        assert any(each.code.sizes for each in compilation.scheduled.values())
        for each in compilation.scheduled.values():
            assemble(each.code.source, "sm_90a")


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
def test_a_chain(assemble, half):
    chain = PersistentKernel(TARGETS["sm_90a"])
    codes = [
        each.code for _, each in kernels(network, chain.target, half) if chain.takes(each.schedule, each.code, 0, 0)
    ]
    assert len(codes) >= 8
    links = [
        Link(code, number, (False,) * len(code.operands), tuple(not each.in_arena for each in code.operands))
        for number, code in enumerate(codes, 1)
    ]
    assert "ld.acquire.gpu" in assemble(chain.program(links, chain.most_arguments, False)[0], "sm_90a")


def test_a_wrong_instruction_is_noticed(assemble):
    with pytest.raises(AssertionError, match="ptxas"):
        assemble('__kernel void k() { __asm__ volatile("no.such.instruction;"); }', "sm_80")
