"""What goes beyond the OpenCL specification: its gates, its checks, and the plain paths."""

import dataclasses
import json
import logging
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from core.harness import Configuration, Fixture
from onnx import parser

from clinfer import DeviceError, OptionError, Session
from clinfer.cli.opening import opened
from clinfer.cli.options import InputOptions, MemoryOptions, ModelOptions
from clinfer.compat import onnxruntime
from clinfer.diagnosis.series import network
from clinfer.kernels.chains import PersistentKernel, WorkStealingChain
from clinfer.opencl import BuildError, Context, Kernel, devices
from clinfer.opencl.quirks import in_process, pocl_cpu
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.gate import QUIRKS
from clinfer.opencl.quirks.unknown_cpu import UNKNOWN_CPU
from clinfer.runtime import in_process as runtime
from clinfer.session import internals
from clinfer.targets.recognition import target_for

MODEL = parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    model (float[4, 8] x) => (float[4, 8] y) { t = Softmax<axis = 1>(x)  y = Softmax<axis = 0>(t) }
""").SerializeToString()
X = np.random.default_rng(0).standard_normal((4, 8), np.float32)
BEYOND = re.compile(r"asm|__builtin|__sync|__atomic|min_vector_width|target\(")


def assert_right(session):
    rows = np.exp(X.astype(float)) / np.exp(X.astype(float)).sum(1, keepdims=True)
    np.testing.assert_allclose(session.run({"x": X})["y"], np.exp(rows) / np.exp(rows).sum(0), rtol=1e-5)


@pytest.fixture
def built(monkeypatch):
    sources, build = [], Context.programs

    def watched(context, given, *rest, **named):
        sources.extend(given)
        return build(context, given, *rest, **named)

    monkeypatch.setattr(Context, "programs", watched)
    return sources


@pytest.fixture
def unchecked():
    """Has the checks run again in this test, and keeps their verdicts from the others."""
    before = [dict(each._verdicts) for each in QUIRKS]
    for each in QUIRKS:
        each._verdicts.clear()
    yield
    for each, verdicts in zip(QUIRKS, before, strict=True):
        each._verdicts.clear()
        each._verdicts.update(verdicts)


@pytest.fixture
def known_cpu(context_on, monkeypatch):
    """A driver that is older than the CPU cannot go without its quirk. Once it has the CPU's name, it needs no more."""
    context_on("cpu")
    monkeypatch.setattr(pocl_cpu, "is_unknown", lambda handle: False)


def logged_on(caplog):
    return set(re.findall(r"the quirk (\S+) is on", caplog.text))


def test_each_quirk_passes_its_check_once_and_is_logged(context, unchecked, built, caplog):
    caplog.set_level(logging.INFO, "clinfer")
    Context(context.device).close()
    Session(MODEL, context).close()
    target_for(context, "mobile")  # Some quirks serve this family alone.
    probes = len(built)
    Session(MODEL, context).close()
    assert logged_on(caplog) == {each.name for each in QUIRKS if each.concerns(context.device)}
    assert len(built) == probes


@pytest.mark.parametrize("route", ["session", "context", "pickled session", "pickled context", "drop-in"])
@pytest.mark.usefixtures("known_cpu")
def test_one_option_switches_all_off(context, route, unchecked, built, caplog):
    caplog.set_level(logging.INFO, "clinfer")
    if route == "drop-in":
        options = {"device": str(context.device.index), "quirks": "0"}
        onnxruntime.InferenceSession(MODEL, providers=[("OpenCLExecutionProvider", options)]).run(None, {"x": X})
    else:
        with Context(context.device, quirks=route.endswith("session")) as own:
            caplog.clear()  # Of what belongs to the context.
            session = Session(MODEL, own, quirks=route.endswith("context"))
            with pickle.loads(pickle.dumps(session)) if route.startswith("pickled") else session as used:
                assert_right(used)
    assert len(built) == 2 and not any(map(BEYOND.search, built))
    assert not logged_on(caplog)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.usefixtures("known_cpu")
def test_a_network_runs_on_the_plain_path(context, precision, built):
    with Context(context.device, quirks=False) as plain:
        fixture = Fixture(plain, Configuration(None, "fused", precision))
        assert len(fixture.check(network, 1e-4).scheduled) == fixture.executor.launch_count
        assert target_for(plain).max_group_size <= 256 and target_for(plain).local_memory <= plain.device.local_memory
    assert not any(map(BEYOND.search, built))


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.usefixtures("known_cpu")
def test_the_plain_path_keeps_wide_conversions_from_a_narrow_library(context_on, lanes, built):
    with Context(context_on("cpu").device, quirks=False) as plain:
        fixture = Fixture(plain, Configuration("cpu"))
        fixture.target = dataclasses.replace(fixture.target, narrow_library=True, lanes=lanes)
        fixture.check(lambda b: b.cast(b.cast(b.floats(4, 64), np.int64), np.float32))
    assert f"#define convert_long{lanes}(x) " in built[0] and not BEYOND.search(built[0])


@pytest.mark.parametrize("version", ["1.8", "3.10", "8.0"])
@pytest.mark.usefixtures("known_cpu")
def test_an_untried_pocl_gets_no_quirk(context_on, version, caplog):
    caplog.set_level(logging.INFO, "clinfer")
    with Session(MODEL, dataclasses.replace(context_on("cpu").device, driver_version=version)) as session:
        assert_right(session)
    assert not logged_on(caplog) and caplog.text.count(f"not tried on version {version}") == 4


def test_a_gpu_whose_checks_fail_gets_the_desktop_family(context_on, unchecked, monkeypatch, caplog):
    build = Context.programs
    monkeypatch.setattr(Context, "programs", lambda context, *rest, **named: build(context, ["nonsense"]))
    posing = dataclasses.replace(context_on("cpu").device, kind="gpu", platform="NVIDIA", compute_capability=(9, 0))
    with Context(posing, cache=None) as context:
        target = target_for(context)
        assert (target.family, target.chains, target.max_group_size) == ("desktop", False, 256)
        with pytest.raises(OptionError, match="needs the quirk inline-ptx, and its check failed"):
            target_for(context, "nvidia")
    assert caplog.text.count("going without the quirk inline-ptx") == 1


@pytest.mark.parametrize("passes", [True, False])
def test_a_model_that_is_traced_during_a_check_heeds_its_verdict(context_on, passes, unchecked, monkeypatch):
    monkeypatch.setattr("clinfer.session._SLOW_TO_TRACE", 0)
    with Session(MODEL, context := context_on("cpu")) as session:
        if not passes:
            CLANG_EXTENSIONS._verdicts[context.device] = "its check failed"
        assert_right(session)
        assert internals(session)[1].compiler.target.clang == passes
        assert context.device in CLANG_EXTENSIONS._verdicts


def test_a_probe_with_wrong_results_turns_its_quirk_off(context, unchecked, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        bind, elsewhere = Kernel.bind, context.buffer(4096)
        context.queue.fill(elsewhere, 0).wait()
        patch.setattr(Kernel, "bind", lambda kernel, buffer: bind(kernel, elsewhere))
        patch.setattr(in_process, "bytes_of", lambda queue, buffer: np.zeros(buffer.nbytes, np.uint8))
        assert target_for(context) == target_for(context, quirks=False)
    assert "wrong results" in caplog.text
    assert_right(Session(MODEL, context))


def test_a_chain_that_does_not_build_gives_way_to_single_launches(context, monkeypatch, caplog):
    monkeypatch.setattr(PersistentKernel, "program", lambda chain, links, *_: ("nonsense", [0] * len(links)))
    monkeypatch.setattr(WorkStealingChain, "program", lambda chain, links: ("nonsense", [0] * len(links)))
    fixture = Fixture(context, Configuration(None))
    assert len(fixture.check(network, 1e-4).scheduled) == fixture.executor.launch_count
    assert "launching kernels singly" in caplog.text


@pytest.mark.parametrize("fault", ["hidden", "deaf"])
@pytest.mark.parametrize("tuning", [None, pytest.param("rapid", marks=pytest.mark.slow)])
def test_so_does_one_that_the_host_cannot_call(context_on, fault, tuning, monkeypatch, caplog, tmp_path):
    def function_at(address, arguments):
        return in_process.function_at(8, arguments) if fault == "hidden" else lambda *arguments: None

    monkeypatch.setattr(runtime, "function_at", function_at)
    tuned = {"tuning": tuning, "tuning_budget": 1, "tuning_file": tmp_path / "tuned.csv"} if tuning else {}
    assert_right(Session(MODEL, context_on("cpu"), **tuned))
    assert "launching kernels singly" in caplog.text


def test_a_kernel_that_does_not_build_is_not_blamed_on_the_chain(context, monkeypatch, caplog):
    session, build = Session(MODEL, context), Context.programs
    with monkeypatch.context() as patch, pytest.raises(BuildError):
        patch.setattr(Context, "programs", lambda context, *rest, **named: build(context, ["nonsense"]))
        session.run({"x": X})
    assert_right(session)
    assert "singly" not in caplog.text


def test_without_quirks_a_driver_that_needs_one_says_so(context_on, monkeypatch):
    device = context_on("cpu").device
    monkeypatch.setattr(pocl_cpu, "is_unknown", lambda handle: True)
    with pytest.raises(DeviceError, match="without the quirk unknown-cpu, and quirks are switched off"):
        Context(device, quirks=False)


def test_the_option_is_true_or_false():
    for make in (Context, lambda **named: Session(MODEL, **named)):
        with pytest.raises(OptionError, match="quirks is True or False"):
            make(quirks="no")


def command(*arguments, status=0):
    ended = subprocess.run([sys.executable, "-m", "clinfer", *arguments], capture_output=True, text=True, check=False)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.slow
def test_the_commands_list_the_quirks_and_take_the_flag(tmp_path):
    assert re.search(r"in-process +on +3\.0", command("doctor"))
    # A driver that is older than the CPU cannot go without its quirk, which is a finding.
    status = int(any(map(UNKNOWN_CPU.concerns, devices())))
    examined = json.loads(command("doctor", "--json", "--no-quirks", status=status))["devices"]
    states = [quirk for device in examined for quirk in device["quirks"]]
    assert states and {(each["on"], each["why_off"]) for each in states} == {(False, "quirks are switched off")}

    only = ["--only", "cpu/fp32/network", "--device", "cpu", "--output", tmp_path / "report.json"]
    report = json.loads(command("selftest", *only, "--json", "--no-quirks"))
    assert report["passed"] and {each["on"] for each in report["quirks"]} == {False}


@pytest.mark.usefixtures("known_cpu")
def test_the_flag_reaches_the_session(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    options = ModelOptions(model=str(tmp_path / "model.onnx"), no_quirks=True)
    with opened(options, InputOptions(), MemoryOptions(), None) as session:
        assert session.context.quirks is False
