"""Each fixture gives a function from a model and its inputs to the outputs in order."""

import functools

import pytest

from clinfer import Session

ON_GPU = [pytest.mark.slow, pytest.mark.gpu]


def _run(configuration, context_on, model, feeds, signature=None, half=False):
    """`half` asks for fp16 where there is a device."""
    backend, _, kind = configuration.partition("-")
    on_device = {"device": context_on(kind), "precision": "fp16" if half else "fp32"} if kind else {}
    with Session(model, backends=[backend], signature=signature, **on_device) as session:
        return list(session.run(feeds).values())


@pytest.fixture(
    params=["reference", pytest.param("fused-cpu", marks=pytest.mark.slow), pytest.param("fused-gpu", marks=ON_GPU)]
)
def run(request, context_on):
    return functools.partial(_run, request.param, context_on)


@pytest.fixture(params=["reference", "fused-cpu", "layered-cpu", pytest.param("fused-gpu", marks=ON_GPU)])
def run_each_way(request, context_on):
    return functools.partial(_run, request.param, context_on)
