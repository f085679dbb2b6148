"""A model that is written into the user's cache the first time it is needed."""

from __future__ import annotations

import argparse
import functools
import hashlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

if TYPE_CHECKING:
    import torch

__all__ = ["BenchmarkModel", "Feeds", "cache_folder", "fill_cache"]

Feeds = dict[str, NDArray[Any]]

_RECIPES = (
    "architectures.py",
    "model_inputs.py",
    "models.py",
    "others.py",
    "quantized.py",
    "relatives.py",
    "torch_export.py",
    "yolo.py",
    "*_networks.py",
)


def cache_folder() -> Path:
    return user_cache_path("clinfer") / "models"


@functools.cache
def _recipes_digest() -> str:
    """A hash of the files that say how models are made, so that a changed recipe makes its model anew."""
    here = Path(__file__).parent
    files = sorted(file for pattern in _RECIPES for file in here.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


@dataclass(frozen=True)
class BenchmarkModel:
    """A model file, inputs for it and, where it comes from PyTorch, the module with the same weights."""

    name: str
    format: Literal["onnx", "tflite"]
    write: Callable[[Path], object]
    make_feeds: Callable[..., Feeds]
    make_module: Callable[[], torch.nn.Module] | None = None
    # The same network with seeded weights, for a model whose own weights need a download.
    seeded_twin: BenchmarkModel | None = None

    def is_cached(self, *, seeded: bool = False) -> bool:
        return self._variant(seeded)._file.exists()

    def path(self, *, seeded: bool = False) -> Path:
        """The model's file, fetched or exported now unless the cache has it."""
        model = self._variant(seeded)
        if not model.is_cached():
            model._store()
        return model._file

    def feeds(self, batch: int = 1, seed: int = 0, **extents: int) -> Feeds:
        """Seeded inputs in the model's order. `extents` sets other free dimensions, such as `length`."""
        return self.make_feeds(np.random.default_rng(seed), batch, **extents)

    def torch_module(self, *, seeded: bool = False) -> torch.nn.Module:
        """The network of `path(seeded=seeded)` in evaluation mode. It takes the feeds in order."""
        make_module = self._variant(seeded).make_module
        if make_module is None:
            raise ValueError(f"{self.name} has no PyTorch module")
        return make_module()

    def _variant(self, seeded: bool) -> BenchmarkModel:
        return self.seeded_twin if seeded and self.seeded_twin else self

    @property
    def _file(self) -> Path:
        return cache_folder() / f"{self.name}-{_recipes_digest()}" / f"{self.name}.{self.format}"

    def _store(self) -> None:
        cache = cache_folder()
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f".{self.name}.lock"), tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
            if self.is_cached():
                return
            staged = Path(scratch) / self._file.name
            self.write(staged)
            self._file.parent.mkdir(exist_ok=True)
            # The model goes last: whoever sees it also finds its external data.
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file == staged):
                file.replace(self._file.with_name(file.name))


def fill_cache(models: Mapping[str, BenchmarkModel], description: str | None) -> None:
    """The command line of a catalogue: store the models named, or all, and print where they are."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(models)}")
    if any(model.seeded_twin for model in models.values()):
        parser.add_argument("--seeded", action="store_true", help="only ONNX models, with seeded weights: no network")
    parser.set_defaults(seeded=False)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in models]:
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(models)}")

    everything = [name for name, model in models.items() if model.format == "onnx" or not options.seeded]
    for name in options.names or everything:
        path = models[name].path(seeded=options.seeded)
        megabytes = sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6
        print(f"{name:26}{megabytes:7.1f} MB  {path}", flush=True)
