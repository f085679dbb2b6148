"""Each option of a session is honoured or refused."""

import numpy as np
import pytest
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder, oracle
from core.two_layers import FEEDS, MODEL, assert_right

import clinfer
from clinfer import Session


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": []}, "empty"),
        ({"backends": ["fused", "npu"]}, "no back end 'npu'"),
        ({"backends": ["gpuacc"]}, "no back end 'gpuacc'"),
        ({"backends": ["GpuFsa", "layered"]}, "'GpuFsa' and 'layered'"),
        ({"backends": ["GpuAcc", "CpuRef", "fused"]}, "'fused' and 'GpuAcc'"),
        ({"backends": None}, "back end"),
        ({"precision": "int8"}, "precision.*'int8'"),
        ({"tuning": "fast"}, "tuning.*'fast'"),
        ({"tuning_budget": 5}, "needs a tuning level"),
        ({"keep_fp32": ["first"]}, "needs precision"),
        ({"backends": ["reference"], "precision": "fp16"}, "cannot honour precision"),
        ({"backends": ["CpuRef", "fused"], "tuning": "rapid", "threads": 1}, "cannot honour tuning, threads"),
    ],
)
def test_refused_before_the_model_is_read(options, message):
    with pytest.raises(clinfer.OptionError, match=message):
        Session("no such file.onnx", **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "fp16", "keep_fp32": ["third"]}, clinfer.OptionError, "no layer.*'third'"),
        ({"family": "quantum"}, clinfer.OptionError, "no kernel family"),
        ({"family": "nvidia", "device": "cpu"}, clinfer.OptionError, "compute capability"),
        ({"threads": -1}, clinfer.OptionError, "threads"),
        ({"tuning": "rapid", "tuning_budget": 0}, clinfer.OptionError, "budget"),
        ({"signature": "serve"}, clinfer.OptionError, "signature"),
        ({"device": "abacus"}, clinfer.DeviceError, "no OpenCL device fits 'abacus'"),
        ({"tuning_file": "no such file.csv"}, clinfer.TuningFileError, "no such file.csv"),
    ],
)
def test_refused_on_opening(options, error, message):
    with pytest.raises(error, match=message):
        Session(MODEL, **options)


def test_threads_cannot_be_set_on_a_given_context(context_on):
    with pytest.raises(clinfer.OptionError, match="threads"):
        Session(MODEL, context_on("cpu"), threads=1)


def test_threads_bound_a_cpu_device():
    with Session(MODEL, "cpu", threads=1) as session:
        assert session.device.compute_units == 1
        assert len(session.profile(FEEDS).kernels) == 2
        assert_right(session.run(FEEDS))


@pytest.mark.parametrize(
    ("backends", "launches"),
    [
        (["fused"], 1),
        (["GpuFsa", "CpuRef"], 1),
        ("CpuAcc", 1),
        (["layered"], 2),
        (["GpuAcc", "CpuAcc", "CpuRef"], 2),
        (["reference"], 0),
        (["CpuRef", "GpuAcc"], 0),
    ],
)
def test_back_ends_by_either_name(context_on, backends, launches):
    m = OnnxBuilder()
    x = m.floats(2, 3)
    with Session(
        m.model(m.node("Abs", m.node("Neg", x))), context_on("cpu") if launches else "auto", "fp32", backends
    ) as session:
        np.testing.assert_array_equal(*session.run(m.feeds).values(), np.abs(m.feeds[x]))
        assert len(session.profile(m.feeds).kernels) == launches
        assert (session.device is None) == (launches == 0)


@pytest.mark.gpu
def test_cpu_acc_needs_a_cpu(context_on):
    with pytest.raises(clinfer.OptionError, match="'CpuAcc' needs a CPU"):
        Session(MODEL, context_on("gpu"), backends=["CpuAcc"])
    with Session(MODEL, backends=["CpuAcc"]) as session:
        assert session.device.kind == "cpu"


@pytest.mark.parametrize("switch", ["share_scratch", "reuse_tensors", None])
def test_memory_switches_keep_results_as_the_arena_grows(context, switch):
    with Session(MODEL, context, **({switch: False} if switch else {})) as session:
        for batch in (3, 200, 3):
            feeds = {"x": np.resize(FEEDS["x"], (batch, 16))}
            assert_right(session.run(feeds), feeds)


def test_the_next_session_uses_what_was_tuned(context, tmp_path):
    m = OnnxBuilder()
    y = m.node("MatMul", m.floats(40, 64), m.normal(64, 48))
    model, file = m.model(y), tmp_path / "tuning.csv"
    wanted = oracle(model)(m.feeds)[y]
    with Session(model, context, tuning="rapid", tuning_file=file) as session:
        assert_close(session.run(m.feeds)[y], wanted, 2e-5)
        (winner,) = session.profile(m.feeds).kernels
    saved, builds = file.read_bytes(), context.builds
    assert winner.tuned and winner.schedule.encode() in saved
    for level in (None, "rapid"):
        with Session(model, context, tuning=level, tuning_file=file) as session:
            assert_close(session.run(m.feeds)[y], wanted, 2e-5)
            assert [(each.schedule, each.tuned) for each in session.profile(m.feeds).kernels] == [
                (winner.schedule, True)
            ]
            assert session.tuner.hits and not session.tuner.misses
    assert (file.read_bytes(), context.builds) == (saved, builds)

    file.write_bytes(saved.replace(winner.schedule.encode(), winner.schedule.replace("=", "=999").encode()))
    with Session(model, context, tuning_file=file) as session:
        assert_close(session.run(m.feeds)[y], wanted, 2e-5)
        assert not session.profile(m.feeds).kernels[0].tuned
