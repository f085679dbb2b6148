"""Model files into the graph's vocabulary. Internal."""

import os
from pathlib import Path

from clinfer.errors import LimitError, ModelError, OptionError
from clinfer.formats.files import Bytes, open_file
from clinfer.formats.hub import download
from clinfer.formats.model import Model

__all__ = ["ModelSource", "load_model"]

ModelSource = str | os.PathLike[str] | bytes
HUB_PREFIX = "hf://"


def load_model(source: ModelSource, signature: str | None = None) -> Model:
    """The format is told from the contents. `signature` picks one of a TFLite model's."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(memoryview(bytes(source)), None, signature)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or an hf:// address, not {type(source).__name__}")
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        path = download(source.removeprefix(HUB_PREFIX))
    else:
        path = Path(source)
    try:
        return _parse(open_file(path, "the model"), path.parent, signature)
    except ModelError as error:
        raise type(error)(f"{source}: {error}") from error


def _parse(data: Bytes, folder: Path | None, signature: str | None) -> Model:
    if not data:
        raise ModelError("the model is empty")
    if bytes(data[:23]) == b"version https://git-lfs":
        raise ModelError("this is a Git LFS pointer, not the model: fetch it with `git lfs pull`")
    try:
        if bytes(data[4:8]) == b"TFL3":
            from clinfer.formats.tflite import load_tflite

            return load_tflite(data, signature)
        if signature is not None:
            raise OptionError("only TFLite models have signatures")
        from clinfer.formats.onnx import load_onnx

        return load_onnx(data, folder)
    except MemoryError:
        raise LimitError("the host has no memory to read the model") from None
