"""A model's inputs, from files or from a seed."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clinfer.cli import spelling
from clinfer.cli.inputs.array_files import ARRAY_SUFFIXES, load_arrays
from clinfer.cli.inputs.extents import Extents
from clinfer.cli.inputs.pictures import read_picture
from clinfer.cli.inputs.seeding import seeded
from clinfer.cli.inputs.sources import Source, sources_of
from clinfer.cli.options import InputOptions
from clinfer.cli.quantizing import quantized
from clinfer.cli.terminal import note
from clinfer.errors import InputError, OptionError
from clinfer.formats.model import TensorInfo
from clinfer.graph import Array


def gather_inputs(infos: Sequence[TensorInfo], options: InputOptions) -> dict[str, Array]:
    """Says where each input came from."""
    gathering, sources = _Gathering(infos, options), sources_of(options, infos)
    if folder := next((source.path for source in sources if os.path.isdir(source.path)), None):
        raise OptionError(f"{folder} is a folder, which only `clinfer run` takes: give one of its files")
    _refuse_picture_options(options, sources)
    if sources:
        gathering.read(sources)
    else:
        gathering.seed(options.seed or 0)
    gathering.extents.refuse_unused()
    gathering.announce()
    return gathering.arrays


class ManyInputs:
    """A reader of the inputs of one run after another, which says how it made the first."""

    def __init__(self, infos: Sequence[TensorInfo], options: InputOptions, runs: Sequence[Sequence[Source]]) -> None:
        every = [source for sources in runs for source in sources]
        _refuse_picture_options(options, every)
        if not any(source.is_picture for source in every):
            _Gathering(infos, options).extents.refuse_unused()
        self._infos, self._options, self._announced = infos, options, False

    def read(self, sources: Sequence[Source]) -> dict[str, Array]:
        gathering = _Gathering(self._infos, self._options)
        gathering.read(sources)
        if any(source.is_picture for source in sources):
            gathering.extents.refuse_unused()
        if not self._announced:
            gathering.announce()
            self._announced = True
        return gathering.arrays


def _refuse_picture_options(options: InputOptions, sources: Sequence[Source]) -> None:
    if (given := options.for_pictures()) and not any(source.is_picture for source in sources):
        raise OptionError(f"{', '.join(given)}: only for pictures, and none was given")


class _Gathering:
    """The inputs of one run as they are read or seeded, each with its origin."""

    def __init__(self, infos: Sequence[TensorInfo], options: InputOptions) -> None:
        self.infos, self.options = {info.name: info for info in infos}, options
        self.extents = Extents(infos, options)
        self.arrays: dict[str, Array] = {}
        self.origins: dict[str, str] = {}

    def announce(self) -> None:
        for name, array in self.arrays.items():
            note(f"Input {name}: {array.dtype}{spelling.shape(array.shape)}, {self.origins[name]}")

    def seed(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        for info in self.infos.values():
            self._add(info.name, seeded(rng, info, self.extents), f"seeded (seed {seed})")

    def read(self, sources: Sequence[Source]) -> None:
        """Files without a name take, in order, the inputs that the others leave."""
        unnamed = []
        for name, path in sources:
            if name is not None:
                self._read_one(name, path)
            elif path.suffix.lower() == ".npz":
                for key, array in load_arrays(path).items():
                    self._add_stored(key, array, path)
            else:
                unnamed.append(path)
        for path in unnamed:
            name = next((name for name in self.infos if name not in self.arrays), None)
            if name is None:
                raise InputError(f"no input is left for {path}: the model has {len(self.infos)}")
            self._read_one(name, path)

    def _read_one(self, name: str, path: Path) -> None:
        if path.suffix.lower() in ARRAY_SUFFIXES:
            arrays = load_arrays(path)
            if name not in arrays and len(arrays) != 1:
                raise InputError(f"{path} has no array {name!r}; it has {', '.join(map(repr, arrays)) or 'none'}")
            self._add_stored(name, arrays.get(name, next(iter(arrays.values()))), path)
        else:
            array, treatment = read_picture(path, self.infos[name], self.extents, self.options)
            self._add(name, array, f"from {path}, {treatment}")

    def _add_stored(self, name: str, array: Array, path: Path) -> None:
        """Floats for a quantized input are the real numbers that it stands for."""
        info = self.infos.get(name)
        if info is None or info.quantization is None or array.dtype.kind != "f":
            self._add(name, array, f"from {path}")
        elif np.isnan(array).any():
            raise InputError(f"{path} has NaN, which the quantized input {name!r} cannot hold")
        else:
            try:
                self._add(name, quantized(array, info.dtype, info.quantization), f"from {path}, quantized")
            except ValueError as error:
                wanted, given = spelling.shape(info.shape), spelling.shape(array.shape)
                raise InputError(f"the input {name!r} must be {wanted}, not {given}") from error

    def _add(self, name: str, array: Array, origin: str) -> None:
        if name in self.arrays:
            raise InputError(f"the input {name!r} is given twice")
        self.arrays[name], self.origins[name] = array, origin
