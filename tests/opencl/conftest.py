import pytest

from clinfer.opencl import Context, devices

DRIVERS = [device for device in devices() if not device.is_simulator]


@pytest.fixture(params=DRIVERS, ids=lambda device: f"{device.kind}-{device.driver_version}")
def each_device(request):
    return request.param


@pytest.fixture
def each_context(each_device):
    with Context(each_device, cache=None) as context:
        yield context


@pytest.fixture
def scale_source():
    return "__kernel void scale(__global float *x, float factor) { x[get_global_id(0)] *= factor; }"
