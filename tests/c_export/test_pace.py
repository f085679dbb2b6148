"""When an exported model wakes the driver's threads."""

import os

import pytest
from c_export.c_models import sentences
from c_export.programs import HERE, STRICT, agree, call

from clinfer.c_export.folder import FILES
from clinfer.cores import usable_cores

ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("paces") / "paces"
    call("gcc", *STRICT, "-I", FILES / "runtime", HERE / "paces.c", "-o", path)
    return path


def teams(program, *events):
    return call(program, *events).splitlines()[1:]


def test_the_affinity_mask_bounds_the_cores(program):
    assert usable_cores() <= int(call(program)) <= len(os.sched_getaffinity(0))
    assert call(*ONE_CORE, program) == "1\n"


def test_helpers_stay_only_between_runs_that_follow_each_other(program):
    runs = ["run,1,1.005", "run,1.033,1.038", "run,1.0381,1.043", "run,1.0431,1.048", "run,2,2.005"]
    assert teams(program, *runs) == ["4", "4", "4 stay", "4 stay", "4"]


def test_short_runs_wake_nobody(program):
    runs = ["run,1,1.0001", "run,2,2.0001", "run,2.0002,2.000205", "run,2.0003,2.000305"]
    assert teams(program, *runs) == ["4", "1", "4 stay", "1"]


def test_a_team_is_halved_while_its_caller_waits_for_a_core(program):
    loads = [(1, 5), (1.005, 5.005), (1.03, 5.03), (1.06, 5.06), (1.09, 5.09), (1.14, 5.09), (1.19, 5.09)]
    events = [
        each for at, (ran, waited) in enumerate(loads, 1) for each in (f"load,{ran},{waited}", f"run,{at},{at}.5")
    ]
    assert teams(program, *events) == ["4", "4", "2", "1", "1", "2", "4"]


def test_one_core_has_no_helpers(encoding, watched):
    session, export = encoding
    with watched.start(export, launcher=ONE_CORE) as program:
        agree(program, session, sentences((3, 40)))
        watched.calls()
        agree(program, session, sentences((3, 40), (3, 39)))
        assert watched.calls()["clEnqueueNDRangeKernel"] == 0
