import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image
from tflite_format.writer import ModelWriter, Type

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
IMAGENET = (PIXELS / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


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
        ([1, 6, 8, 3], np.float32, ["--bgr", "--pixels", "imagenet"], IMAGENET[None, ..., ::-1]),
        ([6, 8, 3], np.float32, ["--bgr", "--mean", "1,2,3", "--scale", "1"], PIXELS[..., ::-1] - (1.0, 2, 3)),
        ([3, "h", "w"], np.uint8, ["--size", "6", "--crop"], PIXELS[:, 1:7].transpose(2, 0, 1)),
        ([1, 6, 8, 3], np.uint8, [], PIXELS[None]),
        ([1, 6, 8, 3], np.int8, [], PIXELS[None] - 128.0),
    ],
)
def test_a_picture_takes_the_models_layout(fed, identity, shape, dtype, options, expected):
    given = fed(identity(shape, dtype), "ein Bild.png", *options)
    assert (given.shape, given.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(given, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [[1, 1, 6, 8], [1, 6, 8, 1], [1, 6, 8]])
def test_colour_becomes_grey(fed, identity, shape):
    luma = PIXELS @ (0.299, 0.587, 0.114)
    np.testing.assert_allclose(fed(identity(shape), "ein Bild.png", "--pixels", "raw"), luma.reshape(shape), atol=0.51)


@pytest.mark.parametrize(("shape", "dtype"), [(["batch", "tokens"], np.int64), ([1, 784], np.float32)])
def test_tokens_and_features_are_no_picture(cli, fed, identity, shape, dtype):
    result = cli("run", identity(shape, dtype), "ein Bild.png", "--backends", "reference", status=1)
    assert "does not take a picture" in result.err


def test_a_picture_is_resized(fed, identity):
    Image.new("RGB", (30, 20), (10, 20, 30)).save("flat.png")
    given = fed(identity([1, 3, 5, 7]), "flat.png", "--pixels", "raw")
    np.testing.assert_array_equal(given, np.broadcast_to(np.reshape([10, 20, 30], (3, 1, 1)), (1, 3, 5, 7)))


def test_size_is_width_then_height(fed, identity):
    assert fed(identity(["n", 3, "h", "w"]), "ein Bild.png", "--size", "10x4").shape == (1, 3, 4, 10)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(2, PIXELS[:, ::-1]), (3, np.rot90(PIXELS, 2)), (6, np.rot90(PIXELS, -1)), (8, np.rot90(PIXELS))],
)
def test_a_picture_is_turned_upright(fed, identity, suffix, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(f"turned.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(fed(identity(["h", "w", 3], np.uint8), f"turned.{suffix}"), upright)


def kinds_of_picture():
    """A file's name, its picture, what else to save with it, and how it looks on white."""
    grey, alpha = PIXELS[..., 0], PIXELS[..., 1]
    greys, cover, entries = np.dstack([grey] * 3), alpha[..., None] / 255, grey % 8
    deep = grey.astype(np.uint16) * 257
    palette = Image.fromarray(entries)
    palette.putpalette(PIXELS[0].tobytes())
    inks = Image.frombytes("CMYK", (8, 6), np.dstack([255 - PIXELS, 0 * grey]).tobytes())
    return [
        ("alpha.png", Image.fromarray(np.dstack([PIXELS, alpha])), {}, PIXELS * cover + 255 * (1 - cover)),
        ("grey alpha.png", Image.fromarray(np.dstack([grey, alpha])), {}, greys * cover + 255 * (1 - cover)),
        ("灰色.png", Image.fromarray(grey), {}, greys),
        ("one bit.png", Image.fromarray(grey > 127), {}, (greys > 127) * 255),
        ("palette.gif", palette, {}, PIXELS[0][entries]),
        ("clear.png", palette, {"transparency": 3}, np.where(entries[..., None] == 3, 255, PIXELS[0][entries])),
        ("deep.png", Image.fromarray(deep), {}, greys),
        ("deep.pgm", Image.fromarray(deep), {}, greys),
        ("deep.tiff", Image.frombytes("I;16B", (8, 6), (deep & 0xFF00).astype(">u2").tobytes()), {}, greys),
        ("inks.tiff", inks, {}, PIXELS),
        ("Чернила.JPG", inks, {"quality": 100, "subsampling": 0}, PIXELS),
    ]


@pytest.mark.parametrize(("name", "picture", "settings", "looks"), kinds_of_picture())
def test_every_kind_of_picture_is_what_a_viewer_shows(fed, identity, name, picture, settings, looks):
    picture.save(name, **settings)
    np.testing.assert_allclose(fed(identity([6, 8, 3]), name, "--pixels", "raw"), looks, atol=1.01)


def test_a_model_with_four_channels_gets_the_alpha(fed, identity):
    stored = np.dstack([PIXELS, PIXELS[..., 0]])
    Image.fromarray(stored).save("alpha.png")
    np.testing.assert_array_equal(fed(identity([6, 8, 4], np.uint8), "alpha.png"), stored)


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [
        (Type(np.int8, 1 / 255, -128), ["ein Bild.png"], PIXELS / 255),
        (Type(np.uint8, 1 / 128, 128), ["ein Bild.png"], PIXELS / 128 - 1),
        (Type(np.int8, 0.02, -10), ["ein Bild.png", "--pixels", "imagenet"], IMAGENET),
        (Type(np.int16, 1 / 32767, 0), ["ein Bild.png"], PIXELS / 255),
        (Type(np.int8, 0.01, 0), ["real.npy"], IMAGENET.clip(-1.28, 1.27)),
    ],
)
def test_a_quantized_input_stands_for_what_was_given(fed, kind, arguments, expected):
    model = ModelWriter()
    model.main.output(model.main.apply("DEQUANTIZE", [model.main.input("x", [1, 6, 8, 3], kind)]))
    Path("quantized.tflite").write_bytes(model.bytes())
    np.save("real.npy", IMAGENET[None])
    np.testing.assert_allclose(fed("quantized.tflite", *arguments)[0], expected, atol=0.51 * kind.scale)


def test_fractions_are_not_rounded_away(cli, fed, identity):
    arguments = (identity([6, 8, 3], np.uint8), "ein Bild.png", "--pixels", "imagenet", "--backends", "reference")
    assert "rounded away" in cli("run", *arguments, status=1).err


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
        (["pickled.npy"], "cannot read pickled.npy: it holds pickled Python objects"),
        (["pickled.npz"], "cannot read pickled.npz: it holds pickled Python objects"),
        (["x=pickled.npz"], "never loaded"),
        (["bare pickle.npy"], "cannot read bare pickle.npy"),
        (["bare pickle.npz"], "cannot read bare pickle.npz"),
        (["floats.tiff"], "no known range"),
        (["page.eps"], "is no picture"),
        (["good.png", "--size", "9"], "'x' takes 8x6"),
        (["good.png", "--size", "8,6"], "WIDTHxHEIGHT"),
        (["good.png", "--dim", f"n={10**30}"], "cannot fill"),
        (["good.npy", "--crop", "--bgr"], "--crop, --bgr: only for pictures"),
        (["small.npy"], "must be float32[n, 6, 8, 3], not float32[2]"),
        (["z=good.npy"], "there is no input 'z'"),
        (["z=good.png"], "there is no input 'z'"),
        (["good.npy", "--shape", "x=2,6,8,3"], "no effect"),
        (["--shape", "x=1,6,8,3", "--dim", "n=2"], "--dim n would have no effect"),
        (["good.npy", "--dim", "n=2"], "has 1 for the dimension 'n', and dims allows only 2"),
        (["good.npy", "--dim", "n=2:4"], "dims allows from 2 to 4"),
        (["--dim", "n=4:2"], "the lowest and the highest"),
        (["--dim", "n=1:"], "NAME=LOW:HIGH"),
        (["good.npy", "--seed", "1"], "for seeded inputs"),
        (["good.npy", "--mean", "1"], "for pictures"),
        (["good.png", "--mean", "1,2"], "2 values, for 3 channels"),
        (["good.png", "--mean", "0.485,0.456,0.406"], "multiply it by 255"),
        (["good.png", "--scale", "1/0"], "numbers or fractions"),
        (["--dim", "m=2"], "no free dimension 'm'; it has 'n'"),
        (["--dim", "n=-2"], "whole numbers"),
        (["--dim", f"n={10**30}"], "cannot make 'x'"),
    ],
)
def test_bad_inputs_are_named(cli, identity, arguments, cause):
    np.save("good.npy", PIXELS[None].astype(np.float32))
    np.save("small.npy", np.zeros(2, np.float32))
    np.save("pickled.npy", np.array([Tripwire()]))
    np.savez("pickled.npz", x=np.array([Tripwire()]))
    Image.fromarray(PIXELS[..., 0].astype(np.float32)).save("floats.tiff")
    Image.fromarray(PIXELS).save("page.eps")
    Image.fromarray(PIXELS).save("good.png")
    for suffix in ("npy", "png"):
        Path(f"cut.{suffix}").write_bytes(Path(f"good.{suffix}").read_bytes()[:150])
    for suffix in ("npy", "npz"):
        Path(f"bare pickle.{suffix}").write_bytes(pickle.dumps(Tripwire()))
    for suffix in ("npz", "txt"):
        Path(f"text.{suffix}").write_text("words")
    result = cli("run", identity(["n", 6, 8, 3]), *arguments, "--backends", "reference", status=1)
    assert cause in result.err.splitlines()[-1]
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("files", "cause"), [(["a.npy"] * 3, "no input is left"), (["a=a.npy", "a=a.npy"], "given twice")]
)
def test_too_many_files_are_refused(cli, difference, files, cause):
    np.save("a.npy", np.zeros((1, 2), np.float32))
    assert cause in cli("run", difference, *files, "--backends", "reference", status=1).err
