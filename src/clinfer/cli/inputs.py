"""A model's inputs, from files or from a seed."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from clinfer.cli import spelling
from clinfer.cli.extents import Extents
from clinfer.cli.options import InputOptions
from clinfer.cli.pictures import layout_of, read_picture, scales_pixels
from clinfer.cli.terminal import note
from clinfer.errors import InputError, OptionError
from clinfer.formats.model import TensorInfo
from clinfer.graph import Array

DEFAULT_PICTURE_SIDE = 224


def gather_inputs(infos: Sequence[TensorInfo], options: InputOptions) -> dict[str, Array]:
    """Says where each input came from."""
    gathering = _Gathering(infos, options)
    if options.files:
        if options.seed is not None:
            raise OptionError("--seed is for seeded inputs, and files were given")
        gathering.read(options.files)
    else:
        gathering.seed(options.seed or 0)
    gathering.extents.refuse_unused()
    if scales_pixels(options) and not gathering.has_picture:
        raise OptionError("--pixels, --mean and --scale are for pictures, and none was given")
    for name, array in gathering.arrays.items():
        note(f"Input {name}: {array.dtype}{spelling.shape(array.shape)}, {gathering.origins[name]}")
    return gathering.arrays


class _Gathering:
    def __init__(self, infos: Sequence[TensorInfo], options: InputOptions) -> None:
        self.infos, self.options = {info.name: info for info in infos}, options
        self.extents = Extents(infos, options.dim or (), options.shape or ())
        self.arrays: dict[str, Array] = {}
        self.origins: dict[str, str] = {}
        self.has_picture = False

    def seed(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        for info in self.infos.values():
            if info.dtype.hasobject:
                raise InputError(f"the input {info.name!r} is no array of numbers, so it cannot be seeded")
            declared = self.extents.declared(info)
            layout = layout_of(declared) if len(declared) == 4 else None
            preferred = {}
            if layout and layout.channels is not None:
                preferred = {
                    layout.height: DEFAULT_PICTURE_SIDE,
                    layout.width: DEFAULT_PICTURE_SIDE,
                    layout.channels: 3,
                }
            shape = self.extents.resolve(info, preferred)
            try:
                array = _seeded(rng, info, shape)
            except ValueError as error:
                raise InputError(f"cannot make {info.name!r} of shape {spelling.shape(shape)}: {error}") from error
            self._add(info.name, array, f"seeded (seed {seed})")

    def read(self, files: Sequence[str]) -> None:
        """Files without a name take, in order, the inputs that the others leave."""
        unnamed = []
        for name, path in map(self._split, files):
            if name is not None:
                self._read_one(name, path)
            elif path.suffix.lower() == ".npz":
                for key, array in _load(path).items():
                    self._add(key, array, f"from {path}")
            else:
                unnamed.append(path)
        for path in unnamed:
            name = next((name for name in self.infos if name not in self.arrays), None)
            if name is None:
                raise InputError(f"no input is left for {path}: the model has {len(self.infos)}")
            self._read_one(name, path)

    def _split(self, given: str) -> tuple[str | None, Path]:
        """Both a name and a path may contain '='."""
        for name in sorted(self.infos, key=len, reverse=True):
            if given.startswith(f"{name}="):
                return name, Path(given.removeprefix(f"{name}="))
        name, equals, path = given.partition("=")
        return (name, Path(path)) if equals and not os.path.exists(given) else (None, Path(given))

    def _read_one(self, name: str, path: Path) -> None:
        if path.suffix.lower() in (".npy", ".npz"):
            arrays = _load(path)
            if name not in arrays and len(arrays) != 1:
                raise InputError(f"{path} has no array {name!r}; it has {', '.join(map(repr, arrays)) or 'none'}")
            self._add(name, arrays.get(name, next(iter(arrays.values()))), f"from {path}")
        elif name in self.infos:
            array, treatment = read_picture(path, self.infos[name], self.extents, self.options)
            self._add(name, array, f"from {path}, {treatment}")
            self.has_picture = True
        else:
            raise InputError(f"there is no input {name!r}; the model has {', '.join(map(repr, self.infos))}")

    def _add(self, name: str, array: Array, origin: str) -> None:
        if name in self.arrays:
            raise InputError(f"the input {name!r} is given twice")
        self.arrays[name], self.origins[name] = array, origin


def _load(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                return {"": np.lib.format.read_array(file, allow_pickle=False)}
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _seeded(rng: np.random.Generator, info: TensorInfo, shape: tuple[int, ...]) -> Array:
    """A model does not say what range its integers have. Wide ones are mostly indices, for which 0 and 1 are safe."""
    if info.dtype.kind not in "iub":
        return np.asarray(rng.random(shape, np.float32), info.dtype)
    if "mask" in info.name.lower():
        return np.ones(shape, info.dtype)
    if info.dtype in (np.int8, np.uint8):
        return rng.integers(0, 256, shape, np.uint8).view(info.dtype)
    return np.asarray(rng.integers(0, 2, shape), info.dtype)
