import json
import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import clinfer
from clinfer.engine.cache import ExecutableCache, ModelFolder
from clinfer.engine.confirming import _ModelTrial
from clinfer.opencl import ProgramCache, devices, select_device
from clinfer.tuning.measure import Bench


def test_devices_marks_the_one_that_auto_picks(cli):
    lines = cli("devices").out.splitlines()
    assert all(any(device.name in line for line in lines) for device in devices())
    assert [line.split()[1] for line in lines if re.match(r" *\* \d", line)] == [str(select_device().index)]


def test_devices_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("clinfer.opencl.devices", list)
    assert "install" in cli("devices", status=1).err


@pytest.mark.parametrize("switches", [[], ["--no-share-scratch", "--no-reuse-tensors", "--backends", "GpuAcc"]])
def test_run_summarises_and_saves(cli, classifier, switches):
    x = np.random.default_rng(1).standard_normal((1, 24), np.float32)
    np.save("x.npy", x)
    (expected,) = onnxruntime.InferenceSession(classifier).run(None, {"x": x})
    result = cli("run", classifier, "x.npy", "-o", "out.npz", "--top-k", 3, *switches)
    np.testing.assert_allclose(np.load("out.npz")["scores"], expected, rtol=1e-4, atol=1e-7)
    assert "scores: float32[1, 16]" in result.out
    assert [int(each) for each in re.findall(r"\[0, (\d+)\]", result.out)] == list(np.argsort(-expected[0])[:3])
    assert select_device().name in result.err
    assert "`clinfer tune`" in result.err
    assert "\x1b" not in result.out + result.err


def test_run_counts_what_is_not_finite(cli, identity):
    np.save("x.npy", np.array([np.nan, 2, np.inf, np.nan, 4], np.float32))
    out = cli("run", identity([5]), "x.npy").out
    assert "min 2, max 4, mean 3" in out
    assert "2 NaN, 1 infinite" in out


@pytest.mark.parametrize("shape", [[], [0, 3]])
def test_run_takes_scalars_and_empty_tensors(cli, identity, shape):
    cli("run", identity(shape), "-o", "y.npy")
    assert list(np.load("y.npy").shape) == shape


@pytest.mark.parametrize(("whole", "verdict"), [(90, "so they are stored"), (99.5, "There is nothing to gain")])
def test_tune_stores_only_what_the_whole_model_confirms(cli, classifier, tmp_path, monkeypatch, whole, verdict):
    def compare(bench, trials, sampling):
        """Every candidate wins alone."""
        assert all(bench.sample(each) for each in trials)
        return [100e6] + [1e6 * whole if isinstance(trials[0], _ModelTrial) else 50e6] * (len(trials) - 1)

    monkeypatch.setattr(Bench, "compare", compare)
    options = classifier, "--device", "cpu", "--tuner-file", tmp_path / "tuned.csv"
    assert verdict in " ".join(cli("tune", *options).out.split())
    tuned, plain = (json.loads(cli("inspect", *each, "--json").out)["steps"] for each in (options, options[:3]))
    assert all(each["tuned"] for each in tuned)
    assert ([each["schedule"] for each in tuned] != [each["schedule"] for each in plain]) == (whole == 90)


def test_tuning_is_stored_used_and_reported(cli, classifier, tmp_path):
    file = tmp_path / "tuned.csv"
    assert "tuned.csv" in cli("run", classifier, "--tuner-file", file, status=1).err
    file.write_text("someone_elses_kernel;4;2;1\n")
    assert re.search(r"0 hits, \d+ miss(es)?, 1 unused row ", cli("run", classifier, "--tuner-file", file).err)
    assert re.search(r"Tuned \d+ kernel", cli("tune", classifier, "--tuner-file", file, "--tuner-budget", 0.2).out)
    stored = file.read_text()
    assert "someone_elses_kernel;4;2;1" in stored
    result = cli("inspect", classifier, "--tuner-file", file)
    assert re.search(r"Tuning: [1-9]", result.err)
    assert "(tuned)" in result.out
    cli("run", classifier, "--tuner-file", file, "--tuner-mode", "use")
    assert file.read_text() == stored


def test_bench_times_the_runs_asked_for(cli, classifier):
    result = cli("bench", classifier, "--runs", 7, "--device", "cpu", "--threads", 1)
    assert "over 7 runs" in result.out
    assert ", 1 thread\n" in result.err


def test_profile_as_tables_json_and_trace(cli, classifier, tmp_path):
    tables = cli("profile", classifier, "--sort", "time").out
    assert all(word in tables for word in ("dense, rectify", "GFLOP/s", "upload", "gaps", "host", "download"))
    data = json.loads(cli("profile", classifier, "--json", "--trace", "trace.json").out)
    assert [kernel["operator"] for kernel in data["kernels"]] == ["MatMul", "Softmax"]
    assert data["kernels"][0]["flops"] >= 2 * 24 * 16
    assert data["kernel_ms"] == pytest.approx(sum(data["by_operator"].values()))
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {each["cat"] for each in slices} == {"upload", "kernel", "download"}
    assert sum(each["dur"] for each in slices if each["cat"] == "kernel") == pytest.approx(1e3 * data["kernel_ms"])


def test_inspect_shows_what_a_run_launches(cli, classifier):
    out = cli("inspect", classifier, "--source").out
    assert "x: float32[batch, 24]" in out
    assert re.search(r"1 +fused +MatMul \+ Relu \[1, 16\]", out)
    assert re.search(r"weights +1.5 KiB", out)
    with clinfer.Session(classifier) as session:
        kernels = session.profile({"x": np.zeros((1, 24), np.float32)}).kernels
    assert f"{len(kernels)} kernels" in out
    assert all(kernel.source in out for kernel in kernels)
    assert "__kernel" not in cli("inspect", classifier).out


def test_inspect_counts_the_launches_that_are_left_after_joining(cli, write_model):
    nodes = [helper.make_node("MatMul", [f"x{layer}", "w"], [f"x{layer + 1}"]) for layer in range(6)]
    weights = {"w": np.random.default_rng(0).standard_normal((16, 16), np.float32)}
    model = write_model(nodes, {"x0": (np.float32, [4, 16])}, {"x6": (np.float32, [4, 16])}, weights)
    assert "launch" not in cli("inspect", model).out
    assert "makes 1 launch " in cli("inspect", model, "--launches", "--device", "cpu").out
    assert "makes 6 launches" in cli("inspect", model, "--launches", "--backends", "layered", "--family", "desktop").out


def test_host_layers_are_announced_explained_or_refused(cli, with_host_layer):
    assert cli("run", with_host_layer).err.count("warning: running on the host: Det") == 1
    assert re.search(
        r"1 +fused +Relu.*\n *2 +reference +Det \| because .+\n *3 +fused", cli("inspect", with_host_layer).out
    )
    for command in ("run", "inspect"):
        assert "'determinant'" in cli(command, with_host_layer, "--backends", "fused", status=1).err


@pytest.mark.parametrize("command", ["run", "profile", "inspect"])
def test_the_reference_back_end_needs_no_device(cli, classifier, command):
    assert "Device: none" in cli(command, classifier, "--backends", "reference").err


@pytest.mark.parametrize("command", ["run", "profile", "inspect"])
def test_names_stay_text(cli, write_model, command):
    name = "[/bold]:smile:[red]\x1b[2J"
    tensors = [{f"{side}{name}": (np.float32, [2, 3, 3])} for side in ("in", "out")]
    model = write_model([helper.make_node("Relu", *tensors, name=name)], *tensors)
    result, refused = cli(command, model), cli(command, model, "--dim", f"{name}=1", status=1)
    for text in (result.out, result.err, refused.err):
        assert r"[/bold]:smile:[red]\x1b[2J" in text
        assert "\x1b" not in text


def test_names_are_spelt_out_where_the_encoding_lacks_them(write_model):
    tensors = [{name: (np.float32, [2])} for name in ("x", "猫")]
    model = write_model([helper.make_node("Relu", *tensors)], *tensors)
    command = [sys.executable, "-m", "clinfer", "inspect", model, "--backends", "reference"]
    ended = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert rb"\u732b: float32[2]" in ended.stdout


def test_cache_is_shown_and_cleared(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for key in "ab":
        ProgramCache().store(key, b"binary")
    assert cli("cache").out.startswith("2 programs")
    assert cli("cache", "clear").out.startswith("Deleted 2 programs")
    assert cli("cache", "show").out.startswith("0 programs")
    ModelFolder(ExecutableCache().folder / "abc").write("0.weights", bytes(5000))
    assert "weights of 1 model" in cli("cache").out
    assert "Deleted the executables and weights of 1 model" in cli("cache", "clear").out
    assert not [*ExecutableCache().folder.iterdir()]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "abacus"], "no OpenCL device fits 'abacus'"),
        (["--backends", ""], "backends is empty"),
        (["--backends", "GpuFsa,layered"], "'GpuFsa' and 'layered'"),
        (["--threads", "-1"], "threads"),
        (["--tuner-mode", "use", "--tuner-level", "normal"], "measures nothing"),
        (["--tuner-budget", "0"], "positive"),
        (["--keep-fp32", "dense"], "fp16"),
        (["-o", "nowhere/out.npz"], "no folder nowhere"),
        (["--labels", "absent.txt"], "cannot read the labels absent.txt"),
    ],
)
def test_a_failure_is_one_message(cli, classifier, arguments, cause):
    result = cli("run", classifier, *arguments, status=1)
    assert not result.out
    (message,) = result.err.splitlines()
    assert message.startswith("error: ")
    assert cause in message


def test_an_interruption_is_quiet(cli, classifier, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(clinfer.Session, "run", interrupt)
    assert "Interrupt" not in cli("bench", classifier, status=130).err


def test_the_module_is_a_command_that_loads_no_format_before_it_must(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "clinfer", "run", str(tmp_path / "absent.onnx")]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert "absent.onnx: cannot read the model" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert not re.search(r"\| +(onnx|tflite|PIL|huggingface_hub)$", ended.stderr, re.MULTILINE)
