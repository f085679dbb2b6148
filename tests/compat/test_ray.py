import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import ray
from onnx import numpy_helper

import clinfer
from clinfer.opencl import devices, select_device
from clinfer.ray import Predictor, _assigned_gpu

WEIGHTS, X = np.split(np.random.default_rng(0).standard_normal((40, 16), np.float32), [16])
Y = np.maximum(X.astype(np.float64) @ WEIGHTS, 0)


def dense(batch="batch", total=False):
    outputs = f"float[{batch}, 16] y" + ", float total" * total
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        dense (float[{batch}, 16] x) => ({outputs}) {{
            sums = MatMul(x, w)
            y = Relu(sums)
            total = ReduceSum<keepdims = 0>(y)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model.SerializeToString()


@pytest.mark.slow
def test_two_actors_share_a_tuning_file():
    # pytest's own folders have names too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(dense())
        np.save(folder / "x.npy", X)
        # Without this file in its home, Ray asks the clouds' metadata services where it is, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": name, "RAY_USAGE_STATS_ENABLED": "0"}
        private["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps to loopback, on Linux too.
        command = [sys.executable, Path(__file__).with_name("ray_program.py"), folder]
        ended = subprocess.run(command, env=os.environ | private, capture_output=True, text=True, timeout=1200)
        assert ended.returncode == 0, ended.stderr
        report, tuned = json.loads((folder / "report.json").read_text()), (folder / "tuning.csv").read_text()

    assert report["address"] == "127.0.0.1"
    assert report["columns"] == ["id", "y", "actor"]
    np.testing.assert_allclose(report["y"], Y, atol=1e-5)
    processes, kinds, threads, measured, hits = zip(*report["actors"], strict=True)
    assert (len(set(processes)), kinds, threads) == (2, ("cpu", "cpu"), (1, 1))
    assert sorted(measured) == [0, 1], "one actor measures the model's one kernel, and the other reads the result"
    assert min(hits) > 0
    assert len(tuned.splitlines()) == 2
    has_gpu = any(device.kind == "gpu" for device in devices())
    assert report["gpu"] == "gpu" if has_gpu else "there is no GPU 0" in report["gpu"]


@pytest.mark.parametrize(
    ("batch", "dims"),
    [
        *((batch, None) for batch in ("batch", 1, 5, 24, 32)),
        *(("batch", {"batch": each}) for each in (5, (0, 7), (6, 10), (30, 40))),
    ],
)
def test_batches_are_cut_or_filled_to_fit_the_model(batch, dims):
    predictor = Predictor(dense(batch), backends=["reference"], dims=dims)
    columns = predictor({"id": np.arange(24), "x": X})
    assert list(columns) == ["id", "y"]
    np.testing.assert_allclose(columns["y"], Y, atol=1e-5)


def test_columns_are_named_outside_ray_too():
    predictor = Predictor(dense(total=True), inputs={"x": "features"}, outputs={"y": "embedding"})
    rows = np.empty(len(X), object)
    rows[:] = list(X)
    np.testing.assert_allclose(predictor({"features": rows})["embedding"], Y, atol=1e-5)
    assert predictor.session.device == select_device()
    assert not ray.is_initialized()


def test_mistakes_are_named():
    predictor = Predictor(dense(total=True), backends=["reference"])
    with pytest.raises(clinfer.OptionError, match="'total' has no row for each"):
        predictor({"x": X})
    with pytest.raises(clinfer.InputError, match=r"no column 'x'.*\['data'\]"):
        predictor({"data": X})
    with pytest.raises(clinfer.InputError, match="differ in shape"):
        predictor({"x": np.array([X[0], X[1, :3]], object)})
    with pytest.raises(clinfer.OptionError, match="no output 'z'"):
        Predictor(dense(), outputs={"z": "z"}, backends=["reference"])


@pytest.mark.parametrize(
    ("number", "shown", "environment", "place"),
    [
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "2"}, 0),
        ("GPU-4b2c", 1, {"CUDA_VISIBLE_DEVICES": "GPU-4b2c"}, 0),
        ("5", 2, {"CUDA_VISIBLE_DEVICES": "4,5"}, 1),
        ("2", 4, {"HIP_VISIBLE_DEVICES": "2"}, 2),
        ("1", 2, {}, 1),
    ],
)
def test_the_assigned_gpu_is_found_whether_or_not_the_driver_hides_the_others(number, shown, environment, place):
    cpu = select_device("cpu")
    integrated = replace(cpu, kind="gpu", platform="integrated")
    cards = [replace(integrated, platform="cards", shares_host_memory=False, index=2 + n) for n in range(shown)]
    assert _assigned_gpu(number, [cpu, integrated, *cards], environment) == cards[place]
