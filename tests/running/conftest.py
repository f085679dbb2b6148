import dataclasses
import functools

import pytest

from clinfer import Session
from clinfer.opencl import Context, select_device


@pytest.fixture(scope="session")
def discrete():
    """A CPU device that claims memory of its own, and so takes the path of a discrete GPU."""
    with Context(dataclasses.replace(select_device("cpu"), shares_host_memory=False), cache=None) as context:
        yield context


@pytest.fixture(params=["in place", "discrete", pytest.param("gpu", marks=pytest.mark.gpu)])
def open_session(request, context_on):
    """`Session`, for each way of running an executable. Its `keywords` tell the context."""
    if request.param == "discrete":
        return functools.partial(Session, device=request.getfixturevalue("discrete"), chain_kernels=False)
    return functools.partial(Session, device=context_on("gpu" if request.param == "gpu" else "cpu"))
