"""An index that is out of range is an error, on the device and on the host, and spoils no later run."""

import numpy as np
import pytest
from checked.index_cases import INDEX_CASES, TFLITE_CASES
from core.harness import assert_close
from core.onnx_builder import oracle
from tflite_format.oracle import litert

from clinfer import InputError, Session

QUICK = ("embedding", "Gather_u8", "GatherND", "ScatterElements", "GATHER")
ORACLE_LACKS = ("Gather_i1", "Gather_u4", "Gather_u8")


def expected(name, feeds):
    case = INDEX_CASES[name]
    if name in TFLITE_CASES:
        return litert(case.model, feeds)[0]
    return feeds["x"][feeds["i"]] if name in ORACLE_LACKS else oracle(case.model)(feeds)["y"]


def is_refused(session, feeds):
    try:
        session.run(feeds)
    except InputError as error:
        return "out of range" in str(error)
    return False


def check(name, session):
    case = INDEX_CASES[name]
    if case.refused:
        assert [value for value, feeds in case.spoilt() if not is_refused(session, feeds)] == []
    else:
        for value, feeds in case.spoilt():
            got = session.run(feeds)["y"]
            # Far away, a float32 coordinate no longer says which pixel it means.
            if feeds["i"].dtype.kind != "f" or abs(value) < 1e3:
                assert_close(got, expected(name, feeds), 1e-4, f"for {value}")
    assert_close(session.run(case.feeds)["y"], expected(name, case.feeds), 1e-4)


@pytest.mark.parametrize("name", INDEX_CASES)
def test_on_the_host(name):
    with Session(INDEX_CASES[name].model, backends=["reference"]) as session, np.errstate(all="ignore"):
        check(name, session)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in INDEX_CASES]
)
def test_on_the_device(context, name):
    with Session(INDEX_CASES[name].model, context, backends=["fused"]) as session:
        check(name, session)
