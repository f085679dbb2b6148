"""Reading files: stored tensors, external data, the Hub, and damage."""

import os
import subprocess
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_format.onnx_models import Fixed, compare, floats, integers, one_node, parsed
from onnx_format.stage_driver import run_model, traced

from clinfer.errors import ModelError, UnsupportedError
from clinfer.formats import load_model
from clinfer.formats.onnx import load_onnx

X, WEIGHTS = floats(2, 64), floats(64, 50)


def matmul():
    return one_node("MatMul", [X, Fixed(WEIGHTS)])[0]


def with_external_data(location, **entries):
    model = matmul()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def assert_multiplies(source):
    np.testing.assert_allclose(run_model(source, {"x0": X})[0], X @ WEIGHTS, atol=1e-5)


def test_declarations():
    model = parsed("g (float[batch, ?, 3] x, seq(float) s, int64 n) => (float[] y) { y = Relu(x) }")
    helper.set_model_props(model, {"labels": "a, b"})
    loaded = load_model(model.SerializeToString())
    assert [(info.shape, info.dtype) for info in loaded.inputs] == [
        (("batch", "x:1", 3), np.float32),
        (None, object),
        ((), np.int64),
    ]
    assert (loaded.outputs[0].shape, loaded.metadata) == (None, {"labels": "a, b"})


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", "c8"])
@pytest.mark.parametrize("raw", [False, True])
def test_stored_tensors(dtype, raw):
    array = integers(-(2**62), 2**62, 3, 5, dtype=dtype) if dtype[0] in "iu" else floats(3, 5).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = helper.make_tensor("t", code, array.shape, array.tobytes() if raw else array, raw)
    (y,) = run_model(one_node("Constant", [], value=tensor)[0].SerializeToString(), {})
    np.testing.assert_array_equal(y, array, strict=True)


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors(places):
    parts = numpy_helper.from_array(np.float32([7, 8]), "t"), numpy_helper.from_array(np.array(places))
    model, _ = one_node("Constant", [], sparse_value=helper.make_sparse_tensor(*parts, [2, 3]))
    assert run_model(model.SerializeToString(), {})[0].tolist() == [[0, 7, 0], [0, 0, 8]]


def test_weights_are_views_of_the_file():
    data = memoryview(matmul().SerializeToString())
    (weights,) = (node for node in traced(load_onnx(data, None).start, {"x0": X}).graph.nodes if node.constant)
    assert np.shares_memory(weights.constant.array(), np.frombuffer(data, np.uint8))


def test_usual_models_load_without_the_onnx_package(tmp_path):
    onnx.save(matmul(), tmp_path / "m.onnx")
    script = "import sys, clinfer.formats as f; f.load_model(sys.argv[1]); sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)


def test_external_data(tmp_path):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder/w").write_bytes(b"odd" + WEIGHTS.tobytes() + b"more")
    path = tmp_path / "m.onnx"
    path.write_bytes(with_external_data("sub folder/w", offset=3, length=WEIGHTS.nbytes))
    assert_multiplies(path)
    with pytest.raises(ModelError, match="opened by its path"):
        load_model(path.read_bytes())
    for data, complaint in [
        (with_external_data("sub folder/w", offset=9, length=WEIGHTS.nbytes), "too short"),
        (with_external_data("sub folder/w", length=8), "holds 2 elements"),
        (with_external_data("sub folder/w", offset="x"), "not a count"),
        (with_external_data("sub folder"), "not a regular file"),
        (with_external_data("sub folder/w", offset=-4), "not a count"),
        (with_external_data("sub folder/w", length=2**63), "too short"),
        (with_external_data("sub\0folder"), "no file name"),
        (with_external_data("gone"), "No such file"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ModelError, match=complaint):
            load_model(path)


def test_external_data_stays_inside_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "w").write_bytes(WEIGHTS.tobytes())
    (folder / "link").symlink_to(tmp_path / "w")
    (folder / "up").symlink_to(tmp_path)
    (folder / "w").write_bytes(WEIGHTS.tobytes())
    for location in "../w", tmp_path / "w", folder / "w", "link", "up/w", "up/model/../w":
        (folder / "m.onnx").write_bytes(with_external_data(location))
        with pytest.raises(ModelError, match="outside the model's folder"):
            load_model(folder / "m.onnx")


def test_only_the_hubs_own_layout_may_link_out_of_the_folder(tmp_path):
    folder = tmp_path / "snapshots/abc"
    folder.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/w").write_bytes(WEIGHTS.tobytes())
    (folder / "w").symlink_to(tmp_path / "blobs/w")
    (folder / "m.onnx").write_bytes(with_external_data("w"))
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(folder / "m.onnx")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "m.onnx").write_bytes(with_external_data("pipe"))
    for name in "pipe", "m.onnx":
        with pytest.raises(ModelError, match="not a regular file"):
            load_model(tmp_path / name)


@pytest.fixture(params=["models--owner--repo/blobs", "blobs/ab"], ids=["own blobs", "shared blobs"])
def hub(request, tmp_path, monkeypatch):
    """The files of the repository owner/repo, served into a cache laid out in either of the client's ways."""
    files = {}

    def download(repository, name, repo_type, revision):
        if repository != "owner/repo" or name not in files:
            raise huggingface_hub.errors.EntryNotFoundError(name)
        blob = tmp_path / request.param / name.replace("/", "-")
        link = tmp_path / "models--owner--repo/snapshots/abc" / name
        for path in blob, link:
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(files[name])
        link.symlink_to(blob)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return files


def test_the_hub_fetches_external_data_too(hub):
    hub |= {"onnx/m.onnx": with_external_data("m.data"), "onnx/m.data": WEIGHTS.tobytes()}
    assert_multiplies("hf://owner/repo/onnx/m.onnx")


def test_hub_errors(hub):
    hub |= {"bad.onnx": with_external_data("../w"), "junk.onnx": b"\xff" * 20}
    for name, complaint in [
        ("", "not of the form"),
        ("x", "no such file"),
        ("bad.onnx", "outside"),
        ("junk.onnx", "damaged"),
    ]:
        with pytest.raises(ModelError, match=complaint):
            load_model(f"hf://owner/repo/{name}")


def test_unsorted_and_unused_nodes_are_accepted():
    model = parsed("g (float[2, 64] x) => (float[2, 64] y) { y = Sub(b, a)  b = Exp(a)  a = Neg(x) }")
    compare(model, {"x": X})
    model.graph.node.add(op_type="Unheard", input=["x"], output=["unused"])
    assert len(load_model(model.SerializeToString()).layers) == 3


def test_all_unknown_operators_are_listed_at_once():
    model = parsed("""g (float[2] x, bool c) => (float[2] y) {
        a = Frobnicate(x)
        b = local.Twiddle(a)
        y = If(c) <then_branch = t () => (float[2] r) { r = Frobnicate(b) },
                   else_branch = e () => (float[2] s) { s = MaxRoiPool<pooled_shape = [1, 1]>(b, b) }>
    }""")
    with pytest.raises(UnsupportedError, match=r"(?s)Frobnicate.*'a', 'r'.*Twiddle.*MaxRoiPool"):
        load_model(model.SerializeToString())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{ a = Add(x, y)  y = Neg(a) }", "cycle"),
        ("{ y = Add(x, y) }", "cycle"),
        ("{ y = Add(x, z) }", "nothing defines the value 'z'"),
        ("{ z = Neg(x) }", "nothing defines the value 'y'"),
        ("{ y = Neg(x)  y = Abs(x) }", "defined twice"),
        ("<float[3] w = {1, 2}> { y = Add(x, w) }", "holds 2 elements"),
        ("<float[99999999, 99999999] w = {1}> { y = Add(x, w) }", "limit"),
        ('{ y = local.F(x) } <domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a) }', "itself"),
    ],
)
def test_inconsistent_models(text, complaint):
    with pytest.raises(ModelError, match=complaint):
        load_model(parsed(f"g (float[2] x) => (float[2] y) {text}").SerializeToString())


def test_a_file_that_is_cut_short_is_refused():
    data = parsed("""g (float[1, 1, 4, 4] x) => (float[A, B] y)
        <float[2, 1, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, int64[2] shape = {2, -1}, int64 two = {2}> {
        a = Conv<pads = [1, 0, 1, 0], strides = [1, 2]>(x, w)
        b = MaxPool<kernel_shape = [2, 2]>(a)
        c = Reshape(b, shape)
        y = Loop(two, "", c) <body = l (int64 i, bool p, float[A, B] v) => (bool p, float[A, B] u) { u = Softmax(v) }>
    }""").SerializeToString()
    run_model(data, {"x": floats(1, 1, 4, 4)})
    for length in range(len(data) - 20):
        with pytest.raises(ModelError):
            load_model(data[:length])
