import pytest
from onnx_format import stage_driver

from clinfer.formats import load_model


def _run(model, feeds, signature=None, half=False):
    stage_driver.load_model = lambda s: load_model(s, signature)
    try:
        return stage_driver.run_model(model, feeds)
    finally:
        stage_driver.load_model = load_model


@pytest.fixture
def run():
    return _run


@pytest.fixture
def run_each_way():
    return _run
