"""A detector in half precision finds what it finds in single precision, though near ties may change places."""

import numpy as np
import pytest
from architectures import ARCHITECTURES
from core.onnx_builder import oracle

from clinfer import Session


@pytest.mark.slow
def test_ssdlite_finds_the_same_boxes(context):
    model = ARCHITECTURES["ssdlite"]
    feeds = model.feeds()
    with Session(model.path(), context, "fp16", ["fused"]) as session:
        got = session.run(feeds)
    wanted = oracle(str(model.path()))(feeds)
    distances = np.abs(got["boxes"][:, None] - wanted["boxes"]).max(axis=-1)
    match = np.where(got["labels"][:, None] == wanted["labels"], distances, np.inf).argmin(axis=1)
    assert sorted(match) == list(range(20))
    np.testing.assert_array_equal(got["labels"], wanted["labels"][match])
    np.testing.assert_allclose(got["boxes"], wanted["boxes"][match], atol=1)  # Pixels, of 320.
    np.testing.assert_allclose(got["scores"], wanted["scores"][match], atol=3e-3)
    np.testing.assert_allclose(wanted["scores"], wanted["scores"][match], atol=3e-3)
