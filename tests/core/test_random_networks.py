"""Random networks for pictures in the GPUs' families, against ONNX Runtime, as their shapes change."""

import dataclasses

import numpy as np
import pytest
from core.harness import CONFIGURATIONS, TARGETS, assert_matches, compiler_for, matrix, traced
from core.onnx_builder import oracle
from core.random_networks import FIXED, random_network
from core.test_random_graphs import assert_sound

from clinfer.compiler.compiler import Compiler
from clinfer.compiler.partition import lowered
from clinfer.diagnosis.fixture import wandering
from clinfer.executable import Chain
from clinfer.formats import load_model
from clinfer.graph import evaluate
from clinfer.kernels import Target
from clinfer.kernels.chains import PersistentKernel

ON_GPUS = [each for each in CONFIGURATIONS if each.family != "cpu" and each.backend == "fused"]
SHAPES = (FIXED, (3, 9, 4), (1, 2, 35))
GPUS = [*TARGETS[1:], Target("nvidia", 132, 512, 200 << 10, 4)]


def check_on_device(fixture, seed, blocks=2):
    """With many compute units, more layers count as small."""
    free = seed % 3 > 0
    if not fixture.target.chains:
        fixture.target = dataclasses.replace(fixture.target, compute_units=132)
    model, feeds_at = random_network(seed, blocks, free)
    entry, wanted = fixture.engine.compiler.entry_point(load_model(model, None)), oracle(model)
    for shape in SHAPES if free else [FIXED]:
        feeds = feeds_at(*shape)
        got, _ = fixture.run_stage(entry, feeds, wandering(seed) if seed % 4 == 3 else None)
        assert_matches(got, wanted(feeds), 3e-2 if fixture.half else 1e-4, f"seed {seed} at {shape}")


@pytest.mark.slow
@matrix({f"seed{seed}": seed for seed in range(12)}, ON_GPUS, quick=1, slow=0)
def test_device(fixture, case):
    check_on_device(fixture, case)


@pytest.mark.parametrize("first", [0, pytest.param(30, marks=pytest.mark.slow)])
def test_passes(first):
    for seed in range(first, first + 30):
        (model, feeds_at), target = random_network(seed), GPUS[seed % 3]
        feeds = feeds_at(*SHAPES[seed // 3 % 3])
        graph = lowered(traced(model, feeds), compiler_for(target, half=seed % 2 == 0).options, target)
        with np.errstate(over="ignore"):
            assert_matches(evaluate(graph, feeds), oracle(model)(feeds), 1e-4, f"seed {seed}")


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)], ids=["few", "many"])
def test_no_link_of_a_chain_reads_what_is_written_beside_it(seeds):
    target = dataclasses.replace(GPUS[-1], chains=True, warp_groups=True)
    for seed in seeds:
        model, feeds_at = random_network(seed, free=False)
        compiler = Compiler(compiler_for(target, half=seed % 2 == 0).options, target, PersistentKernel(target))
        compilation = compiler.compile(compiler.entry_point(load_model(model, None)), feeds_at(*FIXED))
        assert_sound(compilation.executable)
        kernels = compilation.partition.each_kernel()
        for chain in (each for each in compilation.executable.commands if isinstance(each, Chain)):
            written = set()
            for link, row in zip(chain.links, chain.rows, strict=True):
                written, kernel = set() if row.waits else written, kernels[link.number - 1]
                assert written.isdisjoint(kernel.inputs), seed
                written.update(kernel.outputs)
