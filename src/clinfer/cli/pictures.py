"""A picture's file as a model's input."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from clinfer.cli import spelling
from clinfer.cli.extents import Extents
from clinfer.cli.options import InputOptions, Pixels
from clinfer.errors import InputError, OptionError
from clinfer.formats.model import TensorInfo
from clinfer.graph import Array

_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
"""By the count of channels, the likeliest first."""
_PRESETS: dict[Pixels, tuple[str, str]] = {
    "unit": ("0", "1/255"),
    "signed": ("127.5", "1/127.5"),
    "raw": ("0", "1"),
    "imagenet": ("123.675,116.28,103.53", "1/58.395,1/57.12,1/57.375"),
}


@dataclass(frozen=True)
class Layout:
    """Axes of the input. A picture without a channel axis is grey."""

    height: int
    width: int
    channels: int | None


def layout_of(shape: tuple[int | str, ...]) -> Layout | None:
    rank = len(shape)
    if rank in (3, 4):
        last, first = Layout(rank - 3, rank - 2, rank - 1), Layout(rank - 2, rank - 1, rank - 3)
        for count in _MODES:
            if count in (shape[-1], shape[-3]):
                return last if shape[-1] == count else first
    if rank == 4 and isinstance(shape[1], str) and (isinstance(shape[3], str) or shape[2] == shape[3]):
        return Layout(2, 3, 1)  # The count of channels is free, as in exports with every axis dynamic.
    return Layout(rank - 2, rank - 1, None) if rank in (2, 3) else None


def read_picture(path: Path, info: TensorInfo, extents: Extents, options: InputOptions) -> tuple[Array, str]:
    """The input, and in words what was done to the pixels."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError:
        raise InputError(f"{path} is no picture, .npy or .npz file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if picture.mode.startswith("I;16"):  # Pillow's own conversion clips.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))

    layout = layout_of(extents.declared(info))
    if layout is None or info.dtype.kind not in "fiu":
        raise InputError(f"the input {info.name!r}, {info.dtype}{spelling.shape(info.shape)}, does not take a picture")
    preferred = {layout.height: picture.height, layout.width: picture.width}
    shape = extents.resolve(info, preferred if layout.channels is None else preferred | {layout.channels: 3})
    channels = 1 if layout.channels is None else shape[layout.channels]
    if channels not in _MODES or 0 in shape:
        raise InputError(f"a picture cannot fill the shape {spelling.shape(shape)} of {info.name!r}")
    size = shape[layout.width], shape[layout.height]
    pixels = np.atleast_3d(np.asarray(picture.convert(_MODES[channels]).resize(size, Image.Resampling.BILINEAR)))

    values, treatment = _scaled(pixels, info, options)
    if layout.channels is None:
        values = values[..., 0]
    elif layout.channels < layout.height:
        values = values.transpose(2, 0, 1)
    resized = "" if size == picture.size else f"resized from {picture.width}x{picture.height}, "
    return np.broadcast_to(values, shape).astype(info.dtype), f"{resized}{_MODES[channels]} {treatment}"


def _scaled(pixels: Array, info: TensorInfo, options: InputOptions) -> tuple[Array, str]:
    whole = info.dtype.kind in "iu"
    if whole and not scales_pixels(options):
        offset = 128 if info.dtype == np.int8 else 0
        return pixels.astype(np.int16) - offset, f"pixels - {offset}" if offset else "pixels as they are"
    preset_mean, preset_scale = _PRESETS[options.pixels or "unit"]
    mean, scale = options.mean or preset_mean, options.scale or preset_scale
    channels = pixels.shape[-1]
    values = (pixels - _numbers("mean", mean, channels)) * _numbers("scale", scale, channels)
    treatment = f"(pixels - {mean}) * {scale}"
    if whole:
        if quantization := info.quantization:
            values = values / quantization.scales + quantization.zero_points
        limits = np.iinfo(info.dtype)
        return np.rint(values).clip(limits.min, limits.max), f"{treatment}, quantized"
    return values, treatment


def scales_pixels(options: InputOptions) -> bool:
    return (options.pixels, options.mean, options.scale) != (None, None, None)


def _numbers(name: str, text: str, channels: int) -> Array:
    try:
        pairs = (each.partition("/") for each in text.split(","))
        numbers = np.array([float(Fraction(above) / Fraction(below or 1)) for above, _, below in pairs])
    except (ValueError, ArithmeticError):
        raise OptionError(f"--{name} takes numbers or fractions with commas between them, not {text!r}") from None
    if len(numbers) not in (1, channels):
        raise OptionError(f"the {name} has {len(numbers)} values, for {spelling.counted(channels, 'channel')}")
    return numbers
