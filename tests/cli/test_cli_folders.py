import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from PIL import Image
from tflite_format.writer import ModelWriter, Type

ON_HOST = ("--backends", "reference")
NAMES = [f"класс {number},\u00a0می\u200cشود\u3000猫" for number in range(16)]


def save(path, seed, shape=(1, 24)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    array = np.random.default_rng(seed).standard_normal(shape, np.float32)
    np.save(path, array)
    return array


def files_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_bad_files_are_reported_and_the_rest_are_kept(cli, classifier):
    good = {name: save(f"in put/{name}", seed) for seed, name in enumerate(["b.npy", "e.npy", "deep/b.npy", "猫.npy"])}
    good["f.npy"] = save("in put/f.npy", 9, (3, 24))
    Path("in put/a.npy").write_text("words")
    save("in put/c.npy", 0, (2, 5))
    np.save("in put/d.npy", np.array([{}]))
    Path("in put/gone.npy").symlink_to("nothing")
    Path("in put/notes.txt").touch()
    Path("in put/._b.npy").touch()

    result = cli("run", classifier, "in put", "-o", "out", status=1)
    oracle = onnxruntime.InferenceSession(classifier)
    assert files_under("out") == sorted(f"{name}.npz" for name in good)
    for name, x in good.items():
        (expected,) = oracle.run(None, {"x": x})
        np.testing.assert_allclose(np.load(f"out/{name}.npz")["scores"], expected, rtol=1e-4, atol=1e-7)
    assert [line.split("  ")[0] for line in result.out.splitlines()] == [f"in put/{name}" for name in sorted(good)]
    *errors, last = (line for line in result.err.splitlines() if line.startswith("error: "))
    assert all(f"in put/{name}.npy" in line for name, line in zip(["a", "c", "d", "gone"], errors, strict=True))
    assert last == "error: 4 of 9 files failed"
    assert "Skipped 1 entry of in put: .txt" in result.err


def test_a_failure_on_the_device_is_its_own_files(cli, write_model):
    table = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    node = helper.make_node("Gather", ["table", "ids"], ["rows"])
    model = write_model([node], {"ids": (np.int64, [2])}, {"rows": (np.float32, [2, 3])}, {"table": table})
    Path("in").mkdir()
    for number, ids in enumerate([[0, 1], [2, 99], [4, 3]]):
        np.save(f"in/{number}.npy", ids)
    report = json.loads(cli("run", model, "in", "-o", "out", "--json", status=1).out)
    first, second, third = report["results"]
    assert (report["failed"], second["file"]) == (1, "in/1.npy")
    assert "out of range" in second["error"]
    np.testing.assert_array_equal(np.load(first["saved"])["rows"], table[[0, 1]])
    np.testing.assert_array_equal(np.load(third["saved"])["rows"], table[[4, 3]])


def test_files_of_one_name_do_not_overwrite_each_other(cli, identity):
    names = ["a/cat.png", "a/cat.bmp", "b/cat.png"]
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("L", (4 + shade, 3), shade).save(name)
    cli("run", identity([1, 3, "h", "w"], np.uint8), *names, "a", "--size", 2, "-o", "out", *ON_HOST)
    assert files_under("out") == sorted(f"{name}.npz" for name in names)
    for shade, name in enumerate(names):
        np.testing.assert_array_equal(np.load(f"out/{name}.npz")["y"], np.full((1, 3, 2, 2), shade))


def test_other_inputs_stay_the_same_and_old_outputs_are_not_inputs(cli, write_model):
    tensors = {name: (np.float32, [1, 24]) for name in "ab"}
    model = write_model([helper.make_node("Sub", ["a", "b"], ["y"])], tensors, {"y": tensors["a"]})
    a, each = save("a.npy", 0), [save(f"in/{seed}.npy", seed) for seed in (1, 2)]
    for _ in range(2):
        cli("run", model, "b=in", "a.npy", "-o", "in/out", *ON_HOST)
    assert files_under("in/out") == ["1.npy.npz", "2.npy.npz"]
    for seed, b in enumerate(each, 1):
        np.testing.assert_array_equal(np.load(f"in/out/{seed}.npy.npz")["y"], a - b)


def test_an_output_that_cannot_be_saved_costs_only_its_file(cli, classifier):
    for name in "ab":
        save(f"in/{name}.npy", 0)
    Path("out/a.npy.npz").mkdir(parents=True)
    assert "cannot write out/a.npy.npz" in cli("run", classifier, "in", "-o", "out", *ON_HOST, status=1).err
    assert files_under("out") == ["b.npy.npz"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["empty"], "empty has no pictures"),
        (["in", "-o", "in"], "a folder other than in"),
        (["in", "-o", "out.npz"], "takes a folder"),
        (["in/a.npy", "-o", "out"], "ends in .npz"),
        (["z=in"], "there is no input 'z'"),
        ([""], "names no file"),
        (["x="], "names no file"),
        (["in", "--mean", "1"], "only for pictures"),
        (["in", "--shape", "x=2,24"], "no effect"),
    ],
)
def test_a_wrong_option_is_one_message(cli, classifier, arguments, cause):
    Path("empty").mkdir()
    for name in "ab":
        save(f"in/{name}.npy", 0)
    result = cli("run", classifier, *arguments, *ON_HOST, status=1)
    assert result.err.count("error: ") == 1
    assert cause in result.err


def test_only_run_takes_a_folder(cli, classifier):
    save("in/a.npy", 0)
    assert "only `clinfer run`" in cli("bench", classifier, "in", *ON_HOST, status=1).err


def test_the_bar_is_drawn_on_a_terminal_and_leaves_a_pipe_clean(classifier, tmp_path):
    for seed in range(3):
        save(tmp_path / f"in/{seed}.npy", seed)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "clinfer", "run", classifier, "in", *ON_HOST]
    settings = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, env=settings, stdout=subprocess.PIPE, stderr=terminal) as child:
        os.close(terminal)
        drawn = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as stream:  # Linux ends a terminal with an error.
            while more := stream.read(4096):
                drawn += more
        piped = child.stdout.read().decode()
    assert child.returncode == 0
    assert b"running" in drawn
    assert b"0/3" in drawn
    assert [line.split()[0] for line in piped.splitlines()] == [f"in/{seed}.npy" for seed in range(3)]
    assert "\x1b" not in piped


@pytest.mark.parametrize(
    ("start", "line_end", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n\r\n"), ("", "\r", ""), ("", " \n", "")]
)
def test_labels_name_the_largest_values(cli, identity, start, line_end, end):
    Path("名前 1.txt").write_bytes((start + line_end.join(NAMES) + end).encode())
    x = save("in/x.npy", 0, (1, 16))[0]
    options = ("--labels", "名前 1.txt", *ON_HOST)
    top = json.loads(cli("run", identity([1, 16]), "in/x.npy", "--top-k", 99, "--json", *options).out)
    assert [(each["label"], each["value"]) for each in top["outputs"]["y"]["top"]] == [
        (NAMES[index], x[index]) for index in np.argsort(-x)
    ]
    for given in ("in/x.npy", "in"):
        out = cli("run", identity([1, 16]), given, "--top-k", 1, *options).out
        assert [name for name in NAMES if name in out] == [NAMES[x.argmax()]]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("\n".join(NAMES[1:]).encode(), "background class"),
        (b"cat\ndog\n", "has 2 labels, and no output has an axis that long: 'scores' [1, 16]"),
        ("\n".join(NAMES).encode("utf-16"), "UTF-8"),
        (b"\r\n", "no labels"),
    ],
)
def test_labels_that_would_mislead_are_refused(cli, classifier, contents, cause):
    Path("labels.txt").write_bytes(contents)
    assert cause in cli("run", classifier, "--labels", "labels.txt", *ON_HOST, status=1).err


def test_a_quantized_output_is_shown_as_real_numbers(cli):
    model = ModelWriter()
    source = model.main.input("x", [1, 3])
    model.main.output(model.main.apply("QUANTIZE", [source], kind=Type(np.int8, 1 / 256, -128), name="y"))
    Path("quantized.tflite").write_bytes(model.bytes())
    np.save("x.npy", np.array([[0.25, 0.75, 0]], np.float32))
    assert "[0, 1]  0.75  (stored as 64)" in cli("run", "quantized.tflite", "x.npy", *ON_HOST).out
