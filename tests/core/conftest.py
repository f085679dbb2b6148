import pytest
from core.harness import Rig


@pytest.fixture
def rig(request, context_on):
    """Parametrised by `harness.matrix`."""
    kind, way = request.param
    context = context_on(kind)
    if way.family == "nvidia" and (context.device.compute_capability or (0, 0)) < (8, 0):
        pytest.skip("no NVIDIA GPU of compute capability 8.0 or later")
    rig = Rig(context, way)
    yield rig
    rig.compiler.release()
