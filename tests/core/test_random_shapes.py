"""Random models with free extents, compiled at one shape and run at many, against the reference back end."""

import itertools
import random

import numpy as np
import pytest
from core.harness import TARGETS, assert_matches, compiler_for, matrix
from core.random_graphs import random_free_model

from clinfer import InputError, ModelError, Session
from clinfer.diagnosis.fixture import wandering
from clinfer.formats import load_model
from clinfer.graph import Graph, evaluate
from clinfer.graph.dims import is_symbolic, value_of
from clinfer.kernels import Target

EDGES = (0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 48, 49, 63, 64, 65, 127, 128, 129, 384, 385)
"""Primes, and both sides of each tile and size class."""
MOST_ELEMENTS = 40_000
ALL_TARGETS = [*TARGETS, Target("nvidia", 132, 512, 200 << 10, 4)]


def runs(seed, count, edges=EDGES, most=MOST_ELEMENTS):
    """A model, and inputs for it with the reference's outputs, or None where that refuses them.

    The first has equal extents. Others change one extent, or all.
    """
    (model, feeds_at), chance, found = random_free_model(seed), random.Random(seed), []
    extents = (chance.choice((4, 6, 8)),) * 3
    with Session(model, backends=["reference"]) as reference, np.errstate(all="ignore"):
        for _ in range(4 * count):
            if feeds := feeds_at(extents, most if found else np.inf):
                try:
                    found.append((feeds, reference.run(feeds)))
                except (InputError, ModelError):
                    found.append((feeds, None))
            if len(found) == count:
                break
            extents = [chance.choice(chance.choice((edges, edges[:9]))) for _ in range(3)]
    return model, found


def note(seed, feeds):
    return f"seed {seed} at {[each.shape for each in feeds.values()]}"


def check_on_device(fixture, seed, count, choose=None, **limits):
    """Gives the count of shapes that were compared."""
    model, found = runs(seed, count, **limits)
    entry = fixture.engine.compiler.entry_point(load_model(model, None))
    for feeds, wanted in found:
        if wanted is None:
            with pytest.raises((InputError, ModelError)):
                fixture.run_stage(entry, feeds, choose)
        else:
            got, _ = fixture.run_stage(entry, feeds, choose)
            assert_matches(feeds | got, wanted, 3e-2 if fixture.half else 1e-4, note(seed, feeds))
    return sum(wanted is not None for _, wanted in found)


@matrix({f"seed{seed}": seed for seed in range(6)}, quick=1, slow=1)
def test_device(fixture, case):
    assert check_on_device(fixture, case, 8, wandering(case) if case % 3 == 2 else None)


def check_without_device(seed, count=10):
    """Gives the compilations. NumPy computes the graph that the kernels were written from."""
    model, found = runs(seed, count)
    compiler, made = compiler_for(ALL_TARGETS[seed % 4], seed % 8 > 5), {}
    entry = compiler.entry_point(load_model(model, None))
    for feeds, wanted in found:
        shapes = {name: each.shape for name, each in feeds.items()}
        matching = [each for each, match in made.items() if match(feeds) is not None]
        assert matching == [each for each in made if each.executable.signature.covers(shapes, 1)], note(seed, feeds)
        assert len(matching) <= (wanted is not None), note(seed, feeds)
        if wanted is None:
            continue
        if not matching:
            matching.append(compiler.compile(entry, feeds))
            made[matching[0]] = matching[0].executable.signature.matcher([*matching[0].executable.signature.names])
        (compilation,) = matching
        executable = compilation.executable
        dims = {dim.text: n for dim, n in zip(executable.signature.names, made[compilation](feeds), strict=True)}
        empty = {name: each for name, each in compilation.stage.graph.outputs.items() if each.op == "dims"}
        graph = Graph(compilation.partition.graph.inputs, {**compilation.partition.graph.outputs, **empty})
        with np.errstate(all="ignore"):
            assert_matches(feeds | evaluate(graph, feeds, dims), wanted, 1e-4, note(seed, feeds))
        for dispatch in executable.dispatches():
            assert value_of(dispatch.groups, dims) > 0, note(seed, feeds)
    return list(made)


@pytest.mark.parametrize(
    "first", [0, pytest.param(40, marks=pytest.mark.slow), pytest.param(80, marks=pytest.mark.slow)]
)
def test_guards_and_passes(first):
    for seed in range(first, first + 40):
        for each in check_without_device(seed):
            signature = each.executable.signature
            assert each.guards.pins or not signature.pins, seed
            # Unless an extent is so small that a slice or a window leaves nothing, or the class leaves none free.
            if is_symbolic(signature.shapes["x0"]) and 0 not in signature.shapes["x0"]:
                assert all(each.guards.values[name] <= 3 for name in each.guards.pins), seed


@pytest.mark.parametrize("first", [200, pytest.param(215, marks=pytest.mark.slow)])
def test_an_executable_does_not_depend_on_the_shape_that_came_first(first):
    """So neither do results, nor whether a cache has its programs."""
    compared = 0
    for seed in range(first, first + 15):
        model, found = runs(seed, 6)
        compiler, fitting = compiler_for(ALL_TARGETS[seed % 4]), [feeds for feeds, wanted in found if wanted]
        entry = compiler.entry_point(load_model(model, None))
        made = [(feeds, compiler.compile(entry, feeds).executable) for feeds in fitting]
        for (_, one), (feeds, other) in itertools.permutations(made, 2):
            if one.signature.matcher([])(feeds) is not None:
                launches = [[(x.kernel, x.sizes, x.groups) for x in each.dispatches()] for each in (one, other)]
                assert launches[0] == launches[1], note(seed, feeds)
                assert one.signature.guards == other.signature.guards, note(seed, feeds)
                compared += 1
    assert compared > 30
