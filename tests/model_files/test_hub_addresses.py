"""hf:// addresses, served offline from a cache by the Hub's own client."""

import numpy as np
import pytest
from huggingface_hub import constants
from onnx_format.test_onnx_files import WEIGHTS, X, with_external_data

from clinfer import ModelError, Session

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "refs/pr/3": "c" * 40, "feature/x": "d" * 40}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each revision's weights are a multiple of the same matrix, and a dataset's are negated."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for kind, sign in ("models", 1), ("datasets", -1):
        repository = tmp_path / f"{kind}--owner--repo"
        for factor, (revision, commit) in enumerate(COMMITS.items(), 1):
            folder = f"snapshots/{commit}/onnx"
            files = {f"refs/{revision}": commit.encode(), f"{folder}/m@1.onnx": with_external_data("m.data")}
            for name, content in (files | {f"blobs/{commit}": (sign * factor * WEIGHTS).tobytes()}).items():
                (repository / name).parent.mkdir(parents=True, exist_ok=True)
                (repository / name).write_bytes(content)
            (repository / folder / "m.data").symlink_to(repository / "blobs" / commit)


@pytest.mark.parametrize(
    ("repository", "factor"),
    [
        ("owner/repo", 1),
        ("models/owner/repo", 1),
        ("owner/repo@v2", 2),
        (f"models/owner/repo@{COMMITS['v2']}", 2),
        ("owner/repo@refs/pr/3", 3),
        ("owner/repo@feature%2Fx", 4),
        ("datasets/owner/repo@v2", -2),
    ],
)
def test_the_model_and_its_weights_come_from_the_revision(repository, factor):
    (y,) = Session(f"hf://{repository}/onnx/m@1.onnx", backends=["reference"]).run({"x0": X}).values()
    np.testing.assert_allclose(y, X @ (factor * WEIGHTS), atol=1e-5)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        *((each, "not of the form") for each in ("", "repo", "owner/repo@v2", "owner/repo@/m.onnx", "buckets/a/b/m")),
        ("owner/repo@v3/m.onnx", r"owner/repo@v3/m\.onnx: .* not in the local cache"),
    ],
)
def test_errors(address, cause):
    with pytest.raises(ModelError, match=cause):
        Session(f"hf://{address}", backends=["reference"])
