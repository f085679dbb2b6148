"""The same calls go to ONNX Runtime and to its stand-in."""

import json
import logging
import pickle
import queue
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as theirs
import pytest
from onnx import numpy_helper

import clinfer
import clinfer.compat.onnxruntime as ours
from clinfer import opencl
from clinfer.compat.onnxruntime import providers
from clinfer.opencl import select_device

BOTH = (ours, theirs)
OPENCL, CUDA, CPU = "OpenCLExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
ON_HOST = [(OPENCL, {"backends": "reference"})]


def parse(text, ir_version=9):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": 18, "ai.onnx.ml": 3]> {text}')


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def classifier():
    model = parse("""classifier (float[batch, 40] x) => (float[batch, ?] scores, int64[?] label) {
        logits = MatMul(x, w)
        scores = Softmax(logits)
        label = ArgMax<axis = 1, keepdims = 0>(logits)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(random(40, 30), "w"))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.example", "About.", 3
    model.graph.doc_string = "Of the graph."
    onnx.helper.set_model_props(model, {"labels": "a\nb", "é": "ü"})
    return model.SerializeToString()


def oddities():
    model = parse("""oddities (
        float[N, 3, ?] x, float[] any_rank, float[3, 1] w, seq(float[2]) list, optional(float[2]) maybe,
        double[1] negative, string[unk__7] words, float16 half, float[N, 2] votes
    ) => (
        float[?, ?, ?] y, float[] z, float[A, B, C] renamed, int64[] shape, seq(float[2]) same_list, bool given,
        int64[?, ?] places, double[K] doubles, string[?] same_words, float16 same_half, seq(map(int64, float)) tally
    ) <float[3, 1] w = {1, 2, 3}> {
        y = Add(x, w)
        z = Relu(any_rank)
        renamed = Neg(x)
        shape = Shape(x)
        same_list = Identity(list)
        given = OptionalHasElement(maybe)
        places = NonZero(x)
        doubles = Neg(negative)
        same_words = Identity(words)
        same_half = Identity(half)
        tally = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(votes)
    }""")
    model.graph.input[5].type.tensor_type.shape.dim[0].dim_value = -1
    return model.SerializeToString()


def old_weights():
    text = "old (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    return parse(text, ir_version=3).SerializeToString()


CLASSIFIER, FEEDS = classifier(), {"x": random(3, 40)}


def described(session):
    meta = session.get_modelmeta()
    arguments = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return (
        [[(each.name, each.type, each.shape, str(each)) for each in side] for side in arguments],
        {name: getattr(meta, name) for name in dir(theirs.ModelMetadata) if not name.startswith("_")},
    )


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


@pytest.fixture(scope="module")
def sessions():
    return [ort.InferenceSession(CLASSIFIER, providers=[CPU]) for ort in BOTH]


@pytest.mark.parametrize("model", [classifier, oddities, old_weights])
def test_models_are_described_alike(model):
    assert described(ours.InferenceSession(model())) == described(theirs.InferenceSession(model()))


def test_a_shape_is_the_callers_to_change(sessions):
    for session in sessions:
        session.get_inputs()[0].shape[0] = 1
        assert session.get_inputs()[0].shape == ["batch", 40]


@pytest.mark.parametrize("names", [None, [], ["label"], ("label", "scores")])
def test_runs_alike(sessions, names):
    assert_same(*(session.run(names, FEEDS) for session in sessions))
    assert_same(*(session.run(output_names=names, input_feed={"x": FEEDS["x"].tolist()}) for session in sessions))


def test_runs_on_the_best_device_whatever_is_named(sessions):
    assert sessions[0].clinfer_session.device == select_device()
    assert sessions[0].get_providers() == [OPENCL, CPU]
    assert set(sessions[0].get_providers()) <= set(ours.get_available_providers()) <= set(ours.get_all_providers())
    assert ours.get_device() == select_device().kind.upper()


@pytest.mark.parametrize("extra", [{}, {"w": random(3, 1), "maybe": random(2)}])
def test_values_that_are_not_plain_tensors(extra):
    feeds = {"x": random(2, 3, 2), "any_rank": random(4), "list": [random(2)], "negative": np.ones(3)}
    feeds |= {"words": np.array(["a", "bc"]), "half": np.array(1.5, np.float16), "votes": random(2, 2), **extra}
    assert_same(*(ort.InferenceSession(oddities()).run(None, feeds) for ort in BOTH))


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_paths_with_external_data_and_files_that_vanish(tmp_path, sessions, kind):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(CLASSIFIER), path, save_as_external_data=True, location="weights")
    session = ours.InferenceSession(kind(path))
    path.unlink()
    assert described(session) == described(sessions[1])
    assert_same(session.run(None, FEEDS), sessions[1].run(None, FEEDS))


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_fields_and_defaults(name):
    mine, original = (getattr(ort, name)() for ort in BOTH)
    for field in dir(original):
        if not field.startswith("_") and not callable(value := getattr(original, field)):
            assert getattr(mine, field) == getattr(value, "value", value), field
    with pytest.raises(AttributeError):
        mine.misspelt = 1


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_have_the_same_members(name):
    mine, original = ({key: int(each) for key, each in getattr(ort, name).__members__.items()} for ort in BOTH)
    assert mine == original


@pytest.mark.parametrize("override", [("name", "batch"), ("denotation", "DATA_BATCH")])
def test_free_extents_can_be_fixed(override):
    def opened(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        getattr(options, f"add_free_dimension_override_by_{override[0]}")(override[1], 3)
        options.add_free_dimension_override_by_name("absent", 2)
        session = ort.InferenceSession(CLASSIFIER, options)
        (info,) = session.get_inputs()
        with pytest.raises(Exception, match=r"Expected: 3|allows only 3"):
            session.run(None, {info.name: np.zeros([2, *info.shape[1:]], np.float32)})
        return described(session), session.get_session_options().get_session_config_entry(
            "session.intra_op.allow_spinning"
        )

    assert opened(ours) == opened(theirs)


@pytest.mark.parametrize("dims", [{"batch": (2, 8)}, "batch=2:8"])
def test_dims_arrive_as_a_dict_or_as_text(dims):
    session = ours.InferenceSession(CLASSIFIER, providers=[(OPENCL, {"dims": dims, "backends": "reference"})])
    assert session.get_provider_options()[OPENCL]["dims"] == "batch=2:8"
    (info,) = session.get_inputs()
    with pytest.raises(ValueError, match="from 2 to 8"):
        session.run(None, {info.name: np.zeros([9, *info.shape[1:]], np.float32)})


def test_our_options_arrive_as_values_or_as_text(sessions, tmp_path):
    options = ours.SessionOptions()
    options.intra_op_num_threads = 1
    given = {"device": "cpu", "precision": "fp16", "chain_kernels": "0", "backends": "fused,reference"}
    session = ours.InferenceSession(CLASSIFIER, options, [OPENCL, CPU], [given, {"arena_extend_strategy": 1}])
    assert session.clinfer_session.device.compute_units == 1
    assert session.get_provider_options() == {OPENCL: given, CPU: {}}
    exact = sessions[1].run(None, FEEDS)[0]
    assert 1e-5 < abs(session.run(None, FEEDS)[0] - exact).max() < 2e-2

    session.set_providers([(OPENCL, {"tuning": "rapid", "tuning_budget": 2, "tuning_file": tmp_path / "t.csv"})])
    assert (session.clinfer_session.tuner.path, session.clinfer_session.tuner.budget) == (tmp_path / "t.csv", 2)
    session.set_providers(ON_HOST)
    assert session.clinfer_session.device is None
    assert_same(session.run(None, FEEDS)[0], exact)


def test_our_options_are_not_lost_among_the_keywords():
    with pytest.raises(clinfer.OptionError, match=OPENCL):
        ours.InferenceSession(CLASSIFIER, precision="fp16")


def test_loose_spellings_that_the_original_takes():
    options = ours.SessionOptions()
    options.intra_op_num_threads = np.int64(1)
    session = ours.InferenceSession(CLASSIFIER, options, providers=CPU, disabled_optimizers=["ConstantFolding"])
    assert session.get_providers() == [OPENCL, CPU]


def test_a_missing_gpu_is_told(caplog):
    session = ours.InferenceSession(CLASSIFIER, providers=[(CUDA, {"device_id": 0}), (OPENCL, {"device": "cpu"})])
    assert CUDA not in session.get_providers()
    assert "clinfer doctor" in caplog.text


def test_device_id_counts_the_cards_of_the_best_driver(monkeypatch):
    cpu = select_device("cpu")
    integrated = replace(cpu, kind="gpu", platform="Intel")
    card = replace(integrated, platform="NVIDIA CUDA", shares_host_memory=False, compute_capability=(9, 0))
    cards = [replace(card, index=2), replace(card, index=3)]
    monkeypatch.setattr(opencl, "devices", lambda: [cpu, integrated, *cards])
    requests = providers.requests_of([(CUDA, {"device_id": "1"}), CPU], None)
    assert providers.expected_gpu(requests) == cards[1]
    assert list(providers.in_use(requests, cards[1])) == [CUDA, OPENCL, CPU]
    assert (ours.get_device(), ours.get_available_providers()) == ("GPU", [OPENCL, CUDA, CPU])
    with pytest.raises(clinfer.DeviceError, match="no GPU 2"):
        ours.InferenceSession(CLASSIFIER, providers=[(CUDA, {"device_id": 2})])


@pytest.mark.gpu
@pytest.mark.parametrize("named", [None, [CPU], [(CUDA, {"device_id": 0}), CPU]])
def test_programs_land_on_the_gpu(context_on, sessions, named):
    context_on("gpu")
    options = ours.SessionOptions()
    options.intra_op_num_threads = 2
    session = ours.InferenceSession(CLASSIFIER, options, named)
    assert session.clinfer_session.device.kind == "gpu"
    assert (CUDA in session.get_providers()) == (len(named or ()) == 2)
    assert_same(session.run(None, FEEDS), sessions[1].run(None, FEEDS))


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    return options


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda ort, s: s.run(["nothing"], FEEDS), clinfer.InputError),
        (lambda ort, s: s.run("label", FEEDS), clinfer.InputError),
        (lambda ort, s: s.run(None, {}), clinfer.InputError),
        (lambda ort, s: s.run(None, {**FEEDS, "other": random(1)}), clinfer.InputError),
        (lambda ort, s: s.run(None, {"x": random(3, 4)}), clinfer.InputError),
        (lambda ort, s: s.run(None, {"x": np.ones((3, 40), np.int32)}), clinfer.InputError),
        (lambda ort, s: s.run(None, FEEDS, terminated(ort)), clinfer.Error),
        (lambda ort, s: s.run_with_iobinding(s.io_binding()), clinfer.InputError),
        (lambda ort, s: s.io_binding().bind_cpu_input("other", random(1)), clinfer.InputError),
        (lambda ort, s: ort.InferenceSession("no such file.onnx"), clinfer.ModelError),
        (lambda ort, s: ort.InferenceSession(CLASSIFIER[:-200]), clinfer.ModelError),
        (lambda ort, s: ort.InferenceSession(3), clinfer.ModelError),
        (lambda ort, s: ort.SessionOptions().get_session_config_entry("unset"), clinfer.OptionError),
    ],
)
def test_mistakes_raise_what_programs_catch(sessions, mistake, kind):
    with pytest.raises(Exception) as original:
        mistake(theirs, sessions[1])
    caught = getattr(ours.capi.onnxruntime_pybind11_state, original.typename, original.type)
    with pytest.raises(caught) as raised:
        mistake(ours, sessions[0])
    assert isinstance(raised.value, kind)
    carried = pickle.loads(pickle.dumps(raised.value))
    assert (type(carried), str(carried)) == (raised.type, str(raised.value))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"providers": [(OPENCL, {"precison": "fp16"})]}, "no option 'precison'"),
        ({"providers": [(OPENCL, {"threads": "many"})]}, "cannot be 'many'"),
        ({"providers": [(OPENCL, {"precision": "fp8"})]}, "fp8"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "1 providers and 2"),
        ({"providers": [3]}, "not 3"),
    ],
)
def test_bad_providers(arguments, cause):
    with pytest.raises(clinfer.OptionError, match=cause) as raised:
        ours.InferenceSession(CLASSIFIER, **arguments)
    assert isinstance(raised.value, ValueError)


def test_what_cannot_be_honoured_is_refused_or_told(sessions, caplog):
    options = ours.SessionOptions()
    with pytest.raises(clinfer.OptionError, match="operators"):
        options.register_custom_ops_library("libops.so")
    with pytest.raises(clinfer.OptionError, match="weights"):
        options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(random(40, 30)))
    with pytest.raises(clinfer.InputError, match="'cuda' memory"):
        sessions[0].io_binding().bind_input("x", "cuda", 0, np.float32, (3, 40), 4096)
    options.optimized_model_filepath = "optimized.onnx"
    ours.InferenceSession(CLASSIFIER, options)
    assert "optimized.onnx is not written" in caplog.text
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(clinfer.UnsupportedError, match="Det"):
        ours.InferenceSession(parse("g (float[2, 2] x) => (float y) { y = Det(x) }").SerializeToString(), options)


def test_values_and_bindings(sessions):
    def program(ort, session):
        x, scores = FEEDS["x"].copy(), np.zeros((3, 30), np.float32)
        value, binding = ort.OrtValue.ortvalue_from_numpy(x), session.io_binding()
        seen = [value.shape(), value.data_type(), value.element_type(), value.device_name(), value.is_tensor()]
        seen += session.run(None, {"x": value})
        seen += [each.numpy() for each in session.run_with_ort_values(["label"], {"x": value})]
        binding.bind_input("x", value.device_name(), 0, np.float32, value.shape(), value.data_ptr())
        binding.bind_output("label")
        binding.bind_output("scores", "cpu", 0, onnx.TensorProto.FLOAT, scores.shape, scores.ctypes.data)
        session.run_with_iobinding(binding)
        seen += [scores.copy(), *binding.copy_outputs_to_cpu()]
        value.update_inplace(-x)
        label = ort.OrtValue.ortvalue_from_shape_and_type([3], np.int64)
        binding.bind_ortvalue_output("label", label)
        session.run_with_iobinding(binding)
        return [*seen, scores, label.numpy().copy(), binding.get_outputs()[0].numpy().copy()]

    assert_same(*map(program, BOTH, sessions))


def test_a_later_run_writes_into_the_values_of_a_binding(sessions):
    def program(session):
        binding, seen = session.io_binding(), []
        binding.bind_output("scores")
        for factor in 1, -1, 2:
            if factor == 2:
                binding.bind_output("scores")  # Binding again lets go of the value.
            binding.bind_cpu_input("x", factor * FEEDS["x"])
            session.run_with_iobinding(binding)
            seen += [binding.get_outputs()[0].numpy(), *binding.copy_outputs_to_cpu()]
        return seen

    assert_same(*map(program, sessions))


def test_a_binding_follows_a_changing_shape(sessions):
    session = ours.InferenceSession(CLASSIFIER, providers=ON_HOST)
    binding = session.io_binding()
    binding.bind_output("scores")
    for batch in 3, 2:
        binding.bind_cpu_input("x", random(batch, 40))
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), sessions[1].run(["scores"], {"x": random(batch, 40)}))


@pytest.mark.parametrize("rate", [np.array(3), np.array([3]), [3], np.array([[3]])], ids=repr)
def test_a_scalar_input_takes_other_shapes(rate):
    model = parse("""g (float[2] x, int64 rate) => (float[] y, int64 same) {
        factor = Cast<to = 1>(rate)
        y = Mul(x, factor)
        same = Abs(rate)
    }""").SerializeToString()
    pair = ours.InferenceSession(model, providers=ON_HOST), theirs.InferenceSession(model)
    assert_same(*(session.run(None, {"x": random(2), "rate": rate}) for session in pair))
    assert pair[0].get_inputs()[1].shape == []


@pytest.mark.parametrize("given", [str, Path.read_bytes])
def test_an_entry_names_the_folder_of_the_external_data(tmp_path, given):
    for folder, factor in ("beside", 1), ("named", -1):
        model = onnx.load_from_string(CLASSIFIER)
        model.graph.initializer[0].CopyFrom(numpy_helper.from_array(factor * random(40, 30), "w"))
        (tmp_path / folder).mkdir()
        onnx.save(model, tmp_path / folder / "model.onnx", save_as_external_data=True, location="weights")

    def opened(ort, folder):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path / folder))
        return ort.InferenceSession(given(tmp_path / "beside" / "model.onnx"), options)

    session, wanted = opened(ours, "named"), opened(theirs, "named").run(None, FEEDS)
    assert_same(session.run(None, FEEDS), wanted)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), wanted)
    with pytest.raises(clinfer.ModelError, match="external data 'weights'"):
        opened(ours, "missing")


@pytest.mark.parametrize(
    ("key", "usual", "other"),
    [
        ("session.gqa_value_layout", "BNSH", "BNHS"),
        ("session.load_model_format", "ONNX", "ORT"),
        ("session.compile_only", "0", "1"),
    ],
)
def test_entries_that_change_the_meaning_are_refused(key, usual, other):
    options = ours.SessionOptions()
    options.add_session_config_entry(key, usual)
    ours.InferenceSession(CLASSIFIER, options)
    options.add_session_config_entry(key, other)
    with pytest.raises(clinfer.OptionError, match=key):
        ours.InferenceSession(CLASSIFIER, options)


@pytest.mark.slow
def test_a_preloading_server_can_fork(sessions, tmp_path):
    onnx.save(onnx.load_from_string(CLASSIFIER), tmp_path / "model.onnx", save_as_external_data=True)
    np.save(tmp_path / "x.npy", FEEDS["x"])
    command = [sys.executable, Path(__file__).with_name("preloading_server.py"), tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stdout)
    assert report["available"] == ours.get_available_providers()
    assert report["device"] == ours.get_device()
    assert report["in_use"] == ours.InferenceSession(CLASSIFIER, providers=[CUDA]).get_providers()
    assert report["refused"] == ["ModelError", "OptionError", "DeviceError"]
    assert "fork" in report["too_late"]
    for name in "first", "second", "parent":
        for scores in np.load(tmp_path / f"{name}.npy"):
            assert_same(scores, sessions[1].run(None, FEEDS)[0])


def test_run_async(sessions):
    answers = queue.SimpleQueue()
    sessions[0].run_async(None, FEEDS, lambda *answer: answers.put(answer), "first")
    assert_same(list(answers.get(timeout=300)), [sessions[1].run(None, FEEDS), "first", ""])
    sessions[0].run_async(None, {}, lambda *answer: answers.put(answer), "second")
    assert "missing" in answers.get(timeout=300)[2]


def test_profiles_are_chrome_traces(sessions, tmp_path):
    assert [session.end_profiling() for session in sessions] == ["", ""]
    options = ours.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    session = ours.InferenceSession(CLASSIFIER, options)
    session.run(None, FEEDS)
    name = session.end_profiling()
    (file,) = tmp_path.iterdir()
    nodes = [event for event in json.loads(file.read_text()) if event["cat"] == "Node"]
    assert name == str(file)
    assert "MatMul" in {event["args"]["op_name"] for event in nodes}


def test_severity_is_the_loggers_level(caplog):
    caplog.set_level(logging.WARNING, "clinfer")  # To be put back afterwards.
    ours.set_default_logger_severity(3)
    assert logging.getLogger("clinfer").level == logging.ERROR


def test_install_refuses_to_come_too_late():
    with pytest.raises(clinfer.OptionError, match="already imported"):
        ours.install()
