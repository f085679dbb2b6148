import pytest
from core.harness import Fixture


@pytest.fixture
def fixture(request, context_on):
    """Parametrised by `harness.matrix`."""
    kind, configuration = request.param
    context = context_on(kind)
    if configuration.family == "nvidia" and (context.device.compute_capability or (0, 0)) < (8, 0):
        pytest.skip("no NVIDIA GPU of compute capability 8.0 or later")
    fixture = Fixture(context, configuration)
    yield fixture
    fixture.engine.release()
