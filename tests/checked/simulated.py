"""What test_under_oclgrind.py runs inside the simulator. A test here fails if Oclgrind prints any report."""

import dataclasses
import operator
import re
import time
from collections import Counter
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from checked.exact import ExactFixture
from checked.index_cases import INDEX_CASES
from checked.small_cases import SMALL, SWEPT, thresholds_for
from checked.stand_ins import STOOD_IN, SWEPT_BY_STAND_INS, StandInFixture, shallow
from core.free_cases import ALL_FREE_CASES
from core.harness import traced
from core.test_in_place import halves, skipped, uneven
from core.test_random_shapes import check_on_device
from core.test_small_layers import BLOCKS
from state.cache_models import FORMS, PAIRS
from state.decoder_models import DECODERS
from state.state_models import Oracle, assert_same

from clinfer import InputError
from clinfer.diagnosis.cases import REPRESENTATIVE, attention, decoding
from clinfer.diagnosis.fixture import Configuration, WrongResult, wandering
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.engine.variables import with_state
from clinfer.formats import load_model
from clinfer.kernels import FAMILIES, Schedule
from clinfer.opencl import Context, builder

PORTABLE = [family for family in FAMILIES if family != "nvidia"]
CONFIGURATIONS = [Configuration(family, "fused", precision) for precision in ("fp32", "fp16") for family in PORTABLE]
TOLERANCE = 1e-4

every_configuration = pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)


def reports(capfd):
    return re.sub(r"(?m)^\d+ warnings? generated\.$", "", capfd.readouterr().err).strip()


@pytest.fixture(autouse=True)
def build_on_this_thread(monkeypatch):
    """On another, Oclgrind's check for uninitialised values crashes if the program has a constant array."""
    monkeypatch.setattr(builder, "shielded", operator.call)


@pytest.fixture(scope="session")
def tally(request):
    """Prints the figures at the end."""
    launched = []
    yield launched
    programs = {each.code.source: each.schedule.name for each in launched}
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\nchecked {len(launched)} launches of {len(programs)} kernels in {time.process_time():.0f} CPU seconds")
        print(dict(Counter(programs.values())))


@pytest.fixture
def fixture(configuration, capfd, tally):
    with Context("oclgrind", cache=None) as context:
        fixture = ExactFixture(context, configuration)
        yield fixture
    tally += fixture.launched
    if printed := reports(capfd):
        pytest.fail(printed[:1500], pytrace=False)


@pytest.fixture
def small(name):
    with thresholds_for(name):
        yield SMALL[name]


@every_configuration
@pytest.mark.parametrize("name", SMALL)
def test_default_schedules(fixture, small):
    fixture.check(small, TOLERANCE)


@every_configuration
@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_wandering_schedules(fixture, small):
    for seed in range(2):
        fixture.check(small, TOLERANCE, wandering(seed + 2 * fixture.half))


@every_configuration
@pytest.mark.parametrize("name", SWEPT)
def test_every_value_of_every_field(fixture, small):
    """The two precisions share the values out."""
    nearby = {}

    def collect(computation, default, target):
        fitting = [each for each in default.alternatives(computation, target) if each.fits(computation, target)]
        nearby[computation] = fitting[fixture.half :: 2]
        return default

    def next_one(computation, default, target):
        return nearby[computation].pop() if nearby[computation] else default

    fixture.check(small, TOLERANCE, collect)
    while any(nearby.values()):
        fixture.check(small, TOLERANCE, next_one)


@pytest.mark.parametrize(
    ("name", "configuration"),
    [(name, each) for at, name in enumerate(ALL_FREE_CASES) for each in CONFIGURATIONS[at % 2 :: 2]],
    ids=str,
)
def test_changing_shapes(fixture, name):
    """In each family. Single precision takes the default schedules, and half precision others."""
    case = FreeCase(ALL_FREE_CASES[name], fixture.half, classes=True)
    shapes = [(3,) * case.rank, *case.shapes(2, (1, 1, 2, 3, 5), fixture.half)[1:], (1,) * (case.rank - 1) + (17,)]
    fixture.check_shapes(case, shapes, TOLERANCE, wandering(len(name)) if fixture.half else None)
    assert any(each.code.sizes for each in fixture.launched)


@every_configuration
@pytest.mark.parametrize("turn", range(2))
def test_random_models_at_changing_shapes(fixture, configuration, turn):
    seed = 500 + 3 * CONFIGURATIONS.index(configuration) + turn
    assert check_on_device(fixture, seed, 4, wandering(seed) if turn else None, edges=(0, 1, 1, 2, 3, 5, 9), most=3000)


@pytest.mark.parametrize("configuration", [each for each in CONFIGURATIONS if each.family == "desktop"], ids=str)
@pytest.mark.parametrize("block", [*BLOCKS, halves, skipped, uneven], ids=operator.attrgetter("__name__"))
def test_fused_layers(fixture, block):
    """Single precision takes the default schedules, and half precision others."""
    shape = (1, 2, 6, 4) if block is skipped else (2, 2, 5, 12)
    fixture.check(lambda b: block(b, b.floats(*shape)), TOLERANCE, wandering(1) if fixture.half else None)


@pytest.mark.parametrize("configuration", CONFIGURATIONS[:2], ids=str)
@pytest.mark.parametrize("name", INDEX_CASES)
def test_wild_indices(fixture, name):
    case = INDEX_CASES[name]
    graph = traced(case.model, case.feeds)
    fixture.run(graph, case.feeds)
    for _, feeds in case.spoilt():
        with pytest.raises(InputError) if case.refused else nullcontext():
            fixture.run(graph, feeds)


@pytest.mark.parametrize(
    ("name", "configuration"), list(zip(["concat", "scatter-nd", "grouped"], CONFIGURATIONS[::2], strict=True)), ids=str
)
def test_caches(fixture, name):
    form, rng, seen = FORMS[name], np.random.default_rng(0), 0
    entry = fixture.engine.open(with_state(load_model(form.model, None), "auto"))
    oracle = Oracle(form.model, PAIRS, form.first(2))
    for count in (3, 1, 1):
        feeds, seen = form.feeds(rng, 2, seen, count), seen + count
        got, _ = fixture.run_stage(entry, feeds | oracle.state)
        wanted = oracle.run(feeds) | {output: oracle.state[name] for name, output in PAIRS.items()}
        assert_same(got, wanted, 1e-2 if fixture.half else TOLERANCE)


@pytest.mark.parametrize(("configuration", "depth"), list(zip(CONFIGURATIONS, (24, 20, 6, 20), strict=False)), ids=str)
def test_attention_whose_rows_are_not_whole_vectors(fixture, depth):
    fixture.check(decoding(2, 2, 21, depth, used=13), TOLERANCE)
    fixture.check(attention((2,), 9, 9, depth, mask=(9, 9)), TOLERANCE)


@pytest.mark.parametrize(
    ("name", "configuration"),
    [("plain", CONFIGURATIONS[0]), ("grouped", CONFIGURATIONS[1]), ("grouped-fixed", CONFIGURATIONS[5])],
    ids=str,
)
def test_a_token_over_its_cache(fixture, name):
    decoder, rng = DECODERS[name], np.random.default_rng(0)
    decoder = decoder._replace(capacity=min(decoder.capacity, 140))
    entry = fixture.engine.open(with_state(load_model(decoder.model(), None), "auto"))
    for seen in (5, 128):
        feeds, state = decoder.feeds(rng, seen, 1), decoder.state(rng, seen)
        got, wanted = fixture.run_stage(entry, feeds | state)[0], decoder.exact(feeds["x0"], state, seen)
        assert_same({"x2": got["x2"]}, {"x2": wanted["x2"]}, 1e-2 if fixture.half else TOLERANCE)


@pytest.fixture
def stand_in(chip, capfd, tally):
    with Context("oclgrind", cache=None) as context:
        half = chip not in ("blocks", "unsigned", "shuffles")
        fixture = StandInFixture(context, Configuration("desktop", "fused", "fp16" if half else "fp32"), chip)
        yield fixture
    tally += fixture.launched
    if printed := reports(capfd):
        pytest.fail(printed[:1500], pytrace=False)


@pytest.mark.parametrize(("chip", "case", "function"), STOOD_IN.values(), ids=STOOD_IN)
def test_instructions_that_are_stood_in_for(stand_in, chip, case, function):
    stand_in.check(case, TOLERANCE, shallow)
    assert any(f"{function}(" in each.code.body for each in stand_in.launched)


@pytest.mark.parametrize(("chip", "case"), SWEPT_BY_STAND_INS.items(), ids=SWEPT_BY_STAND_INS)
def test_every_value_of_every_field_that_is_stood_in_for(stand_in, chip, case):
    untried = None

    def next_one(computation, default, target):
        nonlocal untried
        if default.replaces is None:
            return default
        if untried is None:
            least = dataclasses.replace(shallow(computation, default, target), rows=1, vectors=1, down=1)
            untried = [
                each for each in Schedule.alternatives(least, computation, target) if each.fits(computation, target)
            ]
        return untried.pop()

    stand_in.check(case, TOLERANCE, next_one)
    while untried:
        stand_in.check(case, TOLERANCE, next_one)
    assert untried == []


@pytest.mark.parametrize(("chip", "name"), [("mfma", "matmul"), ("blocks", "matmul_weights")])
def test_changing_shapes_that_are_stood_in_for(stand_in, chip, name):
    case = FreeCase(ALL_FREE_CASES[name], stand_in.half)
    stand_in.check_shapes(case, [(3,) * case.rank], TOLERANCE, shallow)
    assert any(each.code.sizes and each.schedule.replaces for each in stand_in.launched)


PLANTED = {
    "write past the end": ("cpu", "scalar", "output0[0] =", "output0[1] =", "Invalid write"),
    "read past the end": ("desktop", "gather_columns", "input0[", "input0[1 + 27 * (at == 0) + ", "Invalid read"),
    "read past an image": ("mobile", "matmul_odd", "(int2)(", "(int2)(1024 + ", "Invalid read"),
    "race": ("desktop", "softmax", "barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"),
    "uninitialised register": ("mobile", "matmul_odd", "total[0][0] = 0;", "", "Uninitialized value"),
    "uninitialised memory": ("desktop", "scatter_sum", "at < end;", "at < first;", "Uninitialized value"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_reported(fault, capfd):
    family, name, old, new, report = PLANTED[fault]

    class Faulty(ExactFixture):
        def rewritten(self, source):
            return super().rewritten(source.replace(old, new))

    with Context("oclgrind", cache=None) as context, suppress(WrongResult):
        Faulty(context, Configuration(family)).check(SMALL[name])
    assert report in reports(capfd)
