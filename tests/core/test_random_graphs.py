"""Random models against ONNX Runtime: on devices for a few seeds, and through all that needs no compile for many."""

import itertools

import numpy as np
import pytest
from clinfer.runtime.blueprint import draw_up
from core.harness import TARGETS, matrix
from core.onnx_builder import oracle
from core.random_graphs import random_model

from clinfer import Session
from clinfer.compiler.backends import parse_backends
from clinfer.compiler.fusion import stored
from clinfer.compiler.options import Options
from clinfer.compiler.passes import optimise
from clinfer.formats import load_model
from clinfer.graph import evaluate
from clinfer.kernels import generate, template_for


def traced(model, feeds):
    stage = load_model(model, None).start.trace(feeds)
    assert stage.rest is None
    return stage.graph


def assert_matches(got, wanted, tolerance, note=""):
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype), f"{note} {name}"
        scale = max(np.abs(array).max(initial=0), 1)
        np.testing.assert_allclose(got[name], array, rtol=0, atol=tolerance * scale, err_msg=f"{note} {name}")


@matrix({f"seed{seed}": seed for seed in range(12)}, quick=1, slow=1)
def test_device(fixture, case):
    model, feeds = random_model(case)
    got, _ = fixture.run(traced(model, feeds), feeds)
    assert_matches(feeds | got, oracle(model)(feeds), 3e-2 if fixture.half else 1e-4)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_reference_and_passes(first):
    for seed in range(first, first + 100):
        model, feeds = random_model(seed, steps=14)
        wanted = oracle(model)(feeds)
        with Session(model, backends=["reference"]) as session:
            assert_matches(session.run(feeds), wanted, 1e-4, f"seed {seed}")
        graph = traced(model, feeds)
        for across_layers in (True, False):
            assert_matches(feeds | evaluate(optimise(graph, across_layers, 128), feeds), wanted, 1e-4, f"seed {seed}")


def assert_sound(blueprint):
    """Plays the plan on an arena that remembers whose each byte is."""
    offsets, owners = blueprint.memory.offsets, np.full(blueprint.memory.nbytes, None, object)

    def place(tensor):
        assert offsets[tensor] % 128 == 0 and offsets[tensor] + blueprint.nbytes(tensor) <= owners.size
        return owners[offsets[tensor] : offsets[tensor] + blueprint.nbytes(tensor)]

    def assert_intact(tensors):
        assert all((place(each) == each).all() for each in tensors if each in offsets)

    for tensor in offsets.keys() & blueprint.graph.inputs.values():
        place(tensor)[:] = tensor
    for group in blueprint.groups:
        assert all(each in offsets or each.constant is not None for each in group.inputs)
        for tensor in group.outputs:
            place(tensor)[:] = tensor
        assert_intact([*group.inputs, *group.outputs])
    assert_intact(map(stored, blueprint.graph.outputs.values()))


@pytest.mark.parametrize("first", range(1000, 1150, 50))
def test_plans_are_sound_and_every_kernel_can_be_written(first):
    configurations = itertools.cycle(itertools.product(TARGETS, ("fused", "fused", "layered"), (False, True)))
    for seed, (target, backend, half) in zip(range(first, first + 50), configurations, strict=False):
        options = Options(parse_backends([backend]), half)
        blueprint = draw_up(traced(*random_model(seed, steps=20)), options, target)
        assert_sound(blueprint)
        for work in blueprint.work.values():
            schedule = template_for(work.computation, target).default(work.computation, target)
            assert schedule.fits(work.computation, target), seed
            assert min(generate(work.computation, schedule, target).groups) > 0, seed
