"""The names of a classifier's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clinfer.cli import spelling
from clinfer.errors import OptionError
from clinfer.graph import Array


@dataclass(frozen=True)
class Labels:
    path: Path
    names: tuple[str, ...]

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The last axis that has an entry for each label."""
        return next((axis for axis in reversed(range(len(shape))) if shape[axis] == len(self.names)), None)

    def check_fit(self, outputs: Mapping[str, Array]) -> None:
        """A list that is one too long or short would name every class wrongly, and plausibly."""
        if any(self.axis_in(array.shape) is not None for array in outputs.values()):
            return
        count = len(self.names)
        shapes = ", ".join(f"{name!r} {spelling.shape(array.shape)}" for name, array in outputs.items())
        message = f"{self.path} has {spelling.counted(count, 'line')}, and no output has an axis that long: {shapes}"
        if any(abs(extent - count) == 1 for array in outputs.values() for extent in array.shape[-1:]):
            message += ". Some models and lists start with a background class: add or remove that line"
        raise OptionError(message)


def read_labels(path: Path) -> Labels:
    """One a line. A blank line is a class without a name, except at the end."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OptionError(f"cannot read the labels {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"cannot read the labels {path}: save the file as UTF-8") from error
    if not text.strip():
        raise OptionError(f"{path} has no labels")
    return Labels(path, tuple(line.strip() for line in text.rstrip().split("\n")))
