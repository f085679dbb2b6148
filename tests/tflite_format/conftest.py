"""Each fixture gives a function from a model and its inputs to the outputs in order."""

import functools

import pytest

from clinfer import Session
from clinfer.opencl import Context


@pytest.fixture(scope="session")
def context():
    with Context() as opened:
        yield opened


def _run(request, model, feeds, signature=None, half=False):
    """`half` asks for fp16 where there is a device."""
    on_device = {}
    if request.param != "reference":
        on_device = {"device": request.getfixturevalue("context"), "precision": "fp16" if half else "fp32"}
    with Session(model, backends=[request.param], signature=signature, **on_device) as session:
        return list(session.run(feeds).values())


@pytest.fixture(params=["reference", pytest.param("fused", marks=pytest.mark.slow)])
def run(request):
    return functools.partial(_run, request)


@pytest.fixture(params=["reference", "fused", pytest.param("layered", marks=pytest.mark.slow)])
def run_each_way(request):
    return functools.partial(_run, request)
