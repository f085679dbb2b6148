"""A model's file changes while a session is open: the results are the old model's, or the error says what happened."""

import os
import shutil

import numpy as np
import onnx
import pytest
from ai_edge_litert.schema_py_generated import BufferT
from onnx import TensorProto, helper, numpy_helper
from tflite_format.writer import ModelWriter, options

from clinfer import ModelError, Session
from clinfer.compat import litert, onnxruntime
from clinfer.formats import files, load_model
from clinfer.formats.tflite import outline

OLD, NEW = np.random.default_rng(0).standard_normal((2, 256, 192)).astype(np.float32)
X = np.random.default_rng(1).standard_normal((70, 256)).astype(np.float32)
FORMS = ["onnx", "external", "tflite"]


def write(folder, form, weights):
    """The model's path, and that of the file that holds its weights."""
    folder.mkdir()
    path = folder / "model"
    if form == "tflite":
        model = ModelWriter()
        operands = [model.main.input("x", (-1, 256)), model.main.constant(weights.T), None]
        model.main.output(model.main.apply("FULLY_CONNECTED", operands, options("FullyConnected"), name="y"))
        path.write_bytes(model.bytes())
        return path, path
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", None]) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = helper.make_model(helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(weights, "w")]))
    onnx.save(model, path, save_as_external_data=form == "external", location="weights")
    return path, folder / "weights" if form == "external" else path


def assert_old(y):
    np.testing.assert_allclose(y, X[: len(y)].astype(np.float64) @ OLD, atol=2e-4)


def copy_keeping_times(new, old):
    before = old.stat()
    while old.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock ticks every few milliseconds.
        shutil.copyfile(new, old)
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


IN_PLACE = {
    "copied over": shutil.copyfile,
    "copied over with the same times": copy_keeping_times,
    "cut short": lambda new, old: os.truncate(old, 100),
}
HARMLESS = {
    "replaced by renaming": os.replace,
    "deleted": lambda new, old: old.unlink(),
    "moved": lambda new, old: old.rename(new),
    "linked": lambda new, old: os.link(old, new.with_name("link")),
    "made read-only": lambda new, old: old.chmod(0o400),
}


@pytest.fixture
def changeable(tmp_path, form):
    (path, old), (_, new) = write(tmp_path / "old", form, OLD), write(tmp_path / "new", form, NEW)
    os.utime(old, (0, 0))
    return path, new, old


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", IN_PLACE)
def test_a_file_changed_in_place_is_reported(changeable, change):
    path, new, old = changeable
    with Session(path, backends=["reference"]) as session:
        IN_PLACE[change](new, old)
        with pytest.raises(ModelError, match=f"{old} was changed after it was opened"):
            session.run({"x": X})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", HARMLESS)
def test_a_file_that_keeps_its_contents_keeps_working(changeable, change):
    path, new, old = changeable
    with Session(path, backends=["reference"]) as session:
        HARMLESS[change](new, old)
        assert_old(session.run({"x": X})["y"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", ["copied over", "cut short"])
def test_a_file_changed_during_a_read_is_reported(changeable, change, monkeypatch):
    _, new, old = changeable
    read = os.preadv

    def read_half_and_change(descriptor, buffers, start):
        monkeypatch.undo()
        count = read(descriptor, [buffers[0][: len(buffers[0]) // 2]], start)
        IN_PLACE[change](new, old)
        return count

    data = files.open_file(old, "the model")
    monkeypatch.setattr(os, "preadv", read_half_and_change)
    with pytest.raises(ModelError, match="was changed"):
        files.in_memory(data)


@pytest.mark.parametrize("form", FORMS)
def test_weights_on_the_device_outlast_the_file(changeable, context_on):
    path, new, old = changeable
    with Session(path, device=context_on("cpu")) as session:
        assert_old(session.run({"x": X[:1]})["y"])
        shutil.copyfile(new, old)
        try:
            assert_old(session.run({"x": X})["y"])
        except ModelError as error:  # This shape wants the weights in another layout.
            assert "was changed after it was opened" in str(error)
        assert_old(session.run({"x": X[:1]})["y"])


@pytest.mark.parametrize("form", ["onnx", "external"])
def test_the_onnx_runtime_drop_in_reports_it(changeable):
    path, _, old = changeable
    session = onnxruntime.InferenceSession(path)
    os.truncate(old, 100)
    with pytest.raises(ModelError, match="was changed after it was opened"):
        session.run(None, {"x": X})


@pytest.mark.parametrize("form", ["tflite"])
def test_the_litert_drop_in_keeps_the_old_model(changeable):
    path, _, old = changeable
    interpreter = litert.Interpreter(path)
    os.truncate(old, 100)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X[:1])
    interpreter.invoke()
    assert_old(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


@pytest.mark.parametrize("form", FORMS)
def test_loading_leaves_the_weights_in_the_file(tmp_path, form, monkeypatch):
    path, _ = write(tmp_path / "large", form, np.tile(OLD, 8))
    read, counts = os.preadv, []
    monkeypatch.setattr(outline, "_READ_WHOLE", 0)
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    with Session(path, backends=["reference"]) as session:
        assert 0 < sum(counts) < OLD.nbytes
        assert_old(session.run({"x": X})["y"][:, -192:])


@pytest.mark.parametrize("form", ["onnx", "tflite"])
def test_damage_is_reported_by_path_as_it_is_for_bytes(changeable):
    """A file is parsed in pieces, and bytes as a whole."""
    path, rng = changeable[0], np.random.default_rng(2)
    whole = path.read_bytes()

    def loads(source):
        try:
            return len(load_model(source).layers)
        except ModelError:
            return None

    outcomes = set()
    for place in rng.integers(-400, 400, 200):
        damaged = bytearray(whole)
        damaged[place] = rng.integers(256)
        content = bytes(damaged if place % 8 else whole[:place])
        path.write_bytes(content)
        outcomes.add(outcome := loads(path))
        assert outcome == loads(content)
    assert {None, 1} <= outcomes


def test_weights_after_a_large_flatbuffer_are_read_from_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "_READ_WHOLE", 0)
    model, start = ModelWriter(), 8192
    operands = [model.main.input("x", (-1, 256)), model.main.constant(OLD.T), None]
    model.main.output(model.main.apply("FULLY_CONNECTED", operands, options("FullyConnected"), name="y"))
    model.table.buffers[1] = BufferT(offset=start, size=OLD.nbytes)
    (tmp_path / "model").write_bytes(model.bytes().ljust(start, b"\0") + OLD.T.tobytes())
    assert not any(outline.read_outline(files.open_file(tmp_path / "model", "the model"))[start:])
    assert_old(Session(tmp_path / "model", backends=["reference"]).run({"x": X})["y"])
