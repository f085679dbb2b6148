"""`--dim`, and what `inspect` says of free dimensions."""

import json

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from clinfer import Session

ON_HOST = ("--backends", "reference")
QUICKLY = ("--tuner-file", "tuned.csv", "--tuner-budget", 1e-6, "--json")


@pytest.fixture
def dense(write_model):
    tensors = [{name: (np.float32, ["batch", 8])} for name in "xy"]
    return write_model([helper.make_node("MatMul", ["x", "w"], ["y"])], *tensors, {"w": np.eye(8, dtype="f4")})


@pytest.mark.parametrize("command", ["run", "bench", "profile", "inspect", "compare", "tune"])
def test_every_command_refuses_an_array_outside_the_range(cli, dense, command):
    np.save("x.npy", np.ones((9, 8), np.float32))
    assert "dims allows from 2 to 8" in cli(command, dense, "x.npy", "--dim", "batch=2:8", status=1).err


@pytest.mark.parametrize(("ranges", "shape"), [(("0:9", "1:512"), "[1, 128]"), (("4:9", "1:50"), "[4, 50]")])
def test_seeded_inputs_lie_within_the_ranges(cli, identity, ranges, shape):
    dims = ("--dim", f"batch={ranges[0]}", "--dim", f"length={ranges[1]}")
    assert f"y: float32{shape}" in cli("run", identity(["batch", "length"]), *dims, *ON_HOST).out


def test_a_picture_is_resized_into_the_range(cli, identity):
    Image.new("RGB", (40, 20)).save("wide.png")
    result = cli("run", identity([1, 3, "h", "w"]), "wide.png", "--dim", "w=8:32", *ON_HOST)
    assert "y: float32[1, 3, 20, 32]" in result.out
    assert "resized from 40x20" in result.err


def test_a_number_beside_a_shape_is_only_for_the_other_inputs(cli, write_model):
    tensors = [{name: (np.float32, ["n", 2]) for name in names} for names in ("ab", "y")]
    model = write_model([helper.make_node("Add", ["a", "b"], ["y"])], *tensors)
    assert "y: float32[3, 2]" in cli("run", model, "--shape", "a=3,2", "--dim", "n=1", *ON_HOST).out


def test_inspect_shows_the_size_class_and_a_number_pins(cli, dense):
    assert "\n  batch >= 9\n  batch <= 64\n" in cli("inspect", dense, "--shape", "x=20,8").out
    report = json.loads(cli("inspect", dense, "--dim", "batch=20", "--json").out)
    assert (report["inputs"][0]["shape"], report["guards"], report["pins"]) == ([20, 8], [], [])


def test_inspect_names_the_layer_that_pins(cli, write_model):
    layer, dim = "[red]\x1b[2J", r"\1 d0_4[bold]"
    nodes = [helper.make_node("Add", ["x", "w"], ["y"], name=layer)]
    tensors = [{name: (np.float32, [dim, 8])} for name in "xy"]
    arguments = ("inspect", write_model(nodes, *tensors, {"w": np.ones((5, 8), "f4")}), "--shape", "x=5,8")
    out = cli(*arguments).out
    assert rf"The dimension {dim!r} is pinned by Add '[red]\x1b[2J'" in out
    assert f"  {dim} == 5\n" in out
    (pin,) = json.loads(cli(*arguments, "--json").out)["pins"]
    assert (pin["dimension"], [each["name"] for each in pin["layers"]]) == (dim, [layer])


def misses(model, batches, **dims):
    with Session(model, tuning_file="tuned.csv", dims=dims) as session:
        for batch in batches:
            session.run({"x": np.ones((batch, 8), np.float32)})
        return session.tuner.misses


@pytest.mark.slow
def test_tune_covers_each_size_class_of_a_range(cli, dense):
    assert len(json.loads(cli("tune", dense, "--dim", "batch=2:64", *QUICKLY).out)["kernels"]) == 2
    assert misses(dense, [2, 8, 9, 64], batch=(2, 64)) == 0


@pytest.mark.slow
def test_tuning_for_a_number_serves_sessions_with_and_without_dims(cli, dense):
    cli("tune", dense, "--dim", "batch=20:20", *QUICKLY)
    assert (misses(dense, [20], batch=20), misses(dense, [20])) == (0, 1)
    cli("tune", dense, "--dim", "batch=20", *QUICKLY)
    assert misses(dense, [20, 33]) == 0
