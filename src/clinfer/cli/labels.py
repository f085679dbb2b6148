"""The names of a classifier's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clinfer.cli import spelling
from clinfer.cli.label_formats import parse_labels
from clinfer.errors import OptionError
from clinfer.graph import Array


@dataclass(frozen=True)
class Labels:
    """The names of a classifier's classes, as read from a file."""

    path: Path
    names: tuple[str, ...]
    """By class. One that the file leaves out has an empty name."""
    first_index: int | None = None
    """The lowest index that the file states, or None if it only lists names."""

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The last axis that has an entry for each label."""
        return next((axis for axis in reversed(range(len(shape))) if shape[axis] == len(self.names)), None)

    def fitted(self, outputs: Mapping[str, Array]) -> "Labels":
        """The labels as they fit an output's axis. A list one too long or short would misname classes, and plausibly.

        Indices from 1 either leave out a background class or count from 1: the axis tells which.
        """
        for labels in [self, replace(self, names=self.names[1:])] if self.first_index == 1 else [self]:
            if any(labels.axis_in(array.shape) is not None for array in outputs.values()):
                return labels
        count = len(self.names)
        shapes = ", ".join(f"{name!r} {spelling.shape(array.shape)}" for name, array in outputs.items())
        if self.first_index is not None:
            raise OptionError(
                f"{self.path} numbers its classes from {self.first_index} to {count - 1}, and no output has an axis "
                f"that ends there: {shapes}. If the numbers are part of the names, give those as a JSON list"
            )
        message = f"{self.path} has {spelling.counted(count, 'label')}, and no output has an axis that long: {shapes}"
        if any(abs(extent - count) == 1 for array in outputs.values() for extent in array.shape[-1:]):
            message += ". Some models and lists start with a background class, or a heading: add or remove that line"
        raise OptionError(message)


def read_labels(path: Path) -> Labels:
    try:
        found = parse_labels(path.read_text(encoding="utf-8-sig"), path.suffix.lower())
    except OSError as error:
        raise OptionError(f"cannot read the labels {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"cannot read the labels {path}: save the file as UTF-8") from error
    except OptionError as error:
        raise OptionError(f"cannot read the labels {path}: {error}") from error
    if not any(found if isinstance(found, list) else found.values()):
        raise OptionError(f"{path} has no labels")
    if isinstance(found, list):
        return Labels(path, tuple(found))
    return Labels(path, tuple(found.get(index, "") for index in range(max(found) + 1)), min(found))
