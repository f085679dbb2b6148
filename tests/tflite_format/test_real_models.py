"""The MLPerf Tiny models against LiteRT's reference kernels."""

import numpy as np
import pytest
from tflite_format.oracle import SHARED, assert_same, litert, needs_shared

from clinfer.formats import load_model

pytestmark = needs_shared


def inputs_of_all_kinds(info, rng):
    """Noise, smooth ramps, and both ends of the range."""
    shape = info.shape[1:]
    ramps = [np.sin(sum(np.indices(shape)[axis] * rng.random() / 2 for axis in range(len(shape)))) for _ in range(2)]
    batch = np.stack([rng.uniform(-1, 1, shape), rng.normal(0, 0.1, shape), *ramps, np.ones(shape), -np.ones(shape)])
    return (batch * 127.5 - 0.5).round().astype(np.int8) if info.dtype == np.int8 else batch.astype(np.float32)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        *((name, 1e-4) for name in ("resnet8_float", "vww_float")),
        ("kws_hybrid", 1e-2),  # A last bit can move a value into the next step, when it is quantized on the fly.
        *((name, 0) for name in ("resnet8_int8", "vww_int8", "kws_int8", "anomaly_int8")),
    ],
)
def test_matches_litert(run, name, tolerance):
    model = (SHARED / "models" / f"{name}.tflite").read_bytes()
    loaded = load_model(model)
    feeds = {info.name: inputs_of_all_kinds(info, np.random.default_rng(0)) for info in loaded.inputs}
    assert not loaded.host_nodes
    assert_same(run(model, feeds), litert(model, feeds), tolerance)
