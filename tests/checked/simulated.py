"""What test_under_oclgrind.py runs inside the simulator. A test here fails if Oclgrind prints any report."""

import dataclasses
import re
import time
from collections import Counter
from contextlib import nullcontext, suppress

import pytest
from checked.exact import ExactRig
from checked.index_cases import INDEX_CASES
from checked.small_cases import SMALL, SWEPT

from clinfer import InputError
from clinfer.diagnosis.cases import REPRESENTATIVE
from clinfer.diagnosis.rig import Way, WrongResult, wandering
from clinfer.diagnosis.series import VARYING, in_many_shapes
from clinfer.formats import load_model
from clinfer.kernels import FAMILIES
from clinfer.opencl import Context
from clinfer.passes import winograd

PORTABLE = [family for family in FAMILIES if family != "nvidia"]
WAYS = [Way(family, "fused", precision) for precision in ("fp32", "fp16") for family in PORTABLE]
TOLERANCE = 1e-4

every_way = pytest.mark.parametrize("way", WAYS, ids=str)


def reports(capfd):
    return re.sub(r"(?m)^\d+ warnings? generated\.$", "", capfd.readouterr().err).strip()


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
def rig(way, capfd, tally):
    with Context("oclgrind", cache=None) as context:
        rig = ExactRig(context, way)
        yield rig
    tally += rig.launched
    if printed := reports(capfd):
        pytest.fail(printed[:1500], pytrace=False)


@every_way
@pytest.mark.parametrize("name", SMALL)
def test_default_schedules(rig, name, monkeypatch):
    if name == "conv_winograd":
        monkeypatch.setattr(winograd, "FEWEST_CHANNELS", 1)
        monkeypatch.setattr(winograd, "SMALLEST_SIDE", 1)
    rig.check(SMALL[name], TOLERANCE)


@every_way
@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_wandering_schedules(rig, name):
    for seed in range(2):
        rig.check(SMALL[name], TOLERANCE, wandering(seed + 2 * rig.half))


@every_way
@pytest.mark.parametrize("name", SWEPT)
def test_every_value_of_every_field(rig, name):
    """The two precisions share the values out."""
    nearby = {}

    def collect(computation, default, target):
        fitting = [each for each in default.alternatives(computation, target) if each.fits(computation, target)]
        nearby[computation] = fitting[rig.half :: 2]
        return default

    def next_one(computation, default, target):
        return nearby[computation].pop() if nearby[computation] else default

    rig.check(SMALL[name], TOLERANCE, collect)
    while any(nearby.values()):
        rig.check(SMALL[name], TOLERANCE, next_one)


@every_way
@pytest.mark.parametrize("name", VARYING)
def test_varying_shapes(rig, name):
    for case in in_many_shapes(VARYING[name], 3, extents=(1, 2, 3, 5, 7), even=(2, 4)):
        rig.check(case, TOLERANCE)
    assert any(each.code.scalars for each in rig.launched)


@pytest.mark.parametrize("way", WAYS[:2], ids=str)
@pytest.mark.parametrize("name", INDEX_CASES)
def test_wild_indices(rig, name):
    case = INDEX_CASES[name]
    stage = load_model(case.model).start.trace(case.feeds)
    assert stage.rest is None
    rig.run(stage.graph, case.feeds)
    for _, feeds in case.spoilt():
        with pytest.raises(InputError) if case.refused else nullcontext():
            rig.run(stage.graph, feeds)


PLANTED = {
    "write past the end": ("cpu", "scalar", "output0[0] =", "output0[1] =", "Invalid write"),
    "read past the end": ("desktop", "gather_columns", "input0[", "input0[1 + 27 * (at == 0) + ", "Invalid read"),
    "read past an image": ("mobile", "matmul_odd", "(int2)(", "(int2)(1024 + ", "Invalid read"),
    "race": ("desktop", "softmax", "barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"),
    "uninitialised register": ("mobile", "matmul_odd", " = {0};", ";", "Uninitialized value"),
    "uninitialised memory": ("desktop", "scatter_sum", "at < end;", "at < first;", "Uninitialized value"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_reported(fault, capfd):
    family, name, old, new, report = PLANTED[fault]

    class Faulty(ExactRig):
        def _launch(self, code, places, fault):
            super()._launch(dataclasses.replace(code, source=code.source.replace(old, new)), places, fault)

    with Context("oclgrind", cache=None) as context, suppress(WrongResult):
        Faulty(context, Way(family)).check(SMALL[name])
    assert report in reports(capfd)
