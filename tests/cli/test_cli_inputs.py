from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
IMAGENET = (PIXELS / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)


@pytest.fixture
def fed(cli):
    """What a model that returns its input was given."""

    def run(model, *arguments):
        cli("run", model, *arguments, "--backends", "reference", "-o", "y.npy")
        return np.load("y.npy")

    Image.fromarray(PIXELS).save("ein Bild.png")
    return run


@pytest.fixture
def difference(write_model):
    tensors = {name: (np.float32, ["batch", "length"]) for name in ("a", "b")}
    return write_model([helper.make_node("Sub", ["a", "b"], ["file"])], tensors, {"file": tensors["a"]})


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "expected"),
    [
        ([1, 6, 8, 3], np.float32, [], PIXELS[None] / 255),
        ([6, 8, 3], np.float16, ["--pixels", "raw"], PIXELS),
        (["n", 3, "h", "w"], np.float32, ["--pixels", "imagenet"], IMAGENET.transpose(2, 0, 1)[None]),
        (["n", "c", "h", "w"], np.float32, ["--pixels", "signed"], PIXELS.transpose(2, 0, 1)[None] / 127.5 - 1),
        (["n", "h", "w", 3], np.float32, ["--dim", "n=2"], np.stack([PIXELS, PIXELS]) / 255),
        ([1, 6, 8, 3], np.float32, ["--mean", "1,2,3", "--scale", "1/4"], (PIXELS[None] - (1.0, 2, 3)) / 4),
        ([1, 6, 8, 3], np.uint8, [], PIXELS[None]),
        ([1, 6, 8, 3], np.int8, [], PIXELS[None] - 128.0),
    ],
)
def test_a_picture_takes_the_models_layout(fed, identity, shape, dtype, options, expected):
    given = fed(identity(shape, dtype), "ein Bild.png", *options)
    assert (given.shape, given.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(given, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [[1, 1, 6, 8], [1, 6, 8, 1], [6, 8]])
def test_colour_becomes_grey(fed, identity, shape):
    luma = PIXELS @ (0.299, 0.587, 0.114)
    np.testing.assert_allclose(fed(identity(shape), "ein Bild.png", "--pixels", "raw"), luma.reshape(shape), atol=0.51)


def test_a_picture_is_resized(fed, identity):
    Image.new("RGBA", (30, 20), (10, 20, 30, 40)).save("flat.png")
    given = fed(identity([1, 3, 5, 7]), "flat.png", "--pixels", "raw")
    np.testing.assert_array_equal(given, np.broadcast_to(np.reshape([10, 20, 30], (3, 1, 1)), (1, 3, 5, 7)))


def test_rotation_and_deep_grey(fed, identity):
    model, turned = identity(["h", "w", 3], np.uint8), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(PIXELS).save("turned.png", exif=turned)
    np.testing.assert_array_equal(fed(model, "turned.png"), np.rot90(PIXELS, -1))
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    np.testing.assert_array_equal(fed(model, "deep.png"), PIXELS[..., [0, 0, 0]])


def test_seeded_inputs_are_announced_shaped_and_repeatable(cli, fed, difference):
    assert "Input a: float32[1, 128], seeded" in cli("run", difference, "--backends", "reference").err
    first = fed(difference, "--dim", "batch=3", "--dim", "length=5")
    assert first.shape == (3, 5)
    assert np.array_equal(first, fed(difference, "--shape", "b=3,5"))
    assert not np.array_equal(first, fed(difference, "--shape", "b=3,5", "--seed", 1))


@pytest.mark.parametrize(
    "files",
    [["a.npy", "x=1.npy"], ["b=x=1.npy", "a=a.npy"], ["x=1.npy", "a=a.npy"], ["both.npz"], ["b=both.npz", "a.npy"]],
)
def test_arrays_go_by_name_or_in_order(cli, difference, files):
    a, b = np.random.default_rng(0).standard_normal((2, 2, 3), np.float32)
    np.save("a.npy", a)
    np.save("x=1.npy", b)
    np.savez("both.npz", b=b, a=a)
    cli("run", difference, *files, "--backends", "reference", "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["file"], a - b)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.npy"], "cannot read absent.npy"),
        (["absent.png"], "cannot read absent.png"),
        (["cut.npy"], "cannot read cut.npy"),
        (["cut.png"], "cannot read cut.png"),
        (["text.npz"], "cannot read text.npz"),
        (["text.txt"], "is no picture"),
        (["pickled.npy"], "cannot read pickled.npy"),
        (["small.npy"], "must be float32[n, 6, 8, 3], not float32[2]"),
        (["z=good.npy"], "there is no input 'z'"),
        (["z=good.png"], "there is no input 'z'"),
        (["good.npy", "good.npy"], "no input is left"),
        (["x=good.npy", "x=good.npy"], "given twice"),
        (["good.npy", "--dim", "n=2"], "no effect"),
        (["good.npy", "--seed", "1"], "for seeded inputs"),
        (["good.npy", "--mean", "1"], "for pictures"),
        (["good.png", "--mean", "1,2"], "2 values, for 3 channels"),
        (["good.png", "--scale", "1/0"], "numbers or fractions"),
        (["--dim", "m=2"], "no free dimension 'm'; it has 'n'"),
        (["--dim", "n=-2"], "whole numbers"),
        (["--dim", f"n={10**30}"], "cannot make 'x'"),
    ],
)
def test_bad_inputs_are_named(cli, identity, arguments, cause):
    np.save("good.npy", PIXELS[None].astype(np.float32))
    np.save("small.npy", np.zeros(2, np.float32))
    np.save("pickled.npy", np.array([{}]))
    Image.fromarray(PIXELS).save("good.png")
    for suffix in ("npy", "png"):
        Path(f"cut.{suffix}").write_bytes(Path(f"good.{suffix}").read_bytes()[:150])
    for suffix in ("npz", "txt"):
        Path(f"text.{suffix}").write_text("words")
    result = cli("run", identity(["n", 6, 8, 3]), *arguments, "--backends", "reference", status=1)
    assert cause in result.err.splitlines()[-1]
