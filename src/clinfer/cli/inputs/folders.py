"""Arguments that stand for many runs: a folder, or several files for a model of one input."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clinfer.cli.inputs.array_files import ARRAY_SUFFIXES
from clinfer.cli.inputs.picture_files import PICTURE_SUFFIXES
from clinfer.cli.inputs.sources import Source
from clinfer.cli.spelling import counted
from clinfer.cli.terminal import note
from clinfer.errors import InputError, OptionError


@dataclass(frozen=True)
class FileRun:
    """One run among many, named after the file that sets it apart."""

    path: Path
    sources: Sequence[Source]
    """All that its run reads."""
    saved_as: Path
    """The file's own place and whole name, with .npz added, so that no two are alike."""


def items_of(sources: Sequence[Source], input_count: int, output: Path | None) -> list[FileRun] | None:
    """None if the arguments describe a single run."""
    folders = [source for source in sources if os.path.isdir(source.path)]
    for_one_input = input_count == 1
    if for_one_input and len(sources) > 1:
        varying = sources
    elif len(folders) == 1:
        varying = folders
    elif folders:
        raise OptionError("a model of several inputs takes one folder: put each run's arrays into one .npz file")
    else:
        return None
    places = [os.path.abspath(each.path if each in folders else each.path.parent) for each in varying]
    root = os.path.commonpath(places)
    items = {}
    for source in varying:
        for path in _files_in(source.path, output) if source in folders else [source.path]:
            own = Source(source.name, path)
            together = [own] if for_one_input else [own if each == source else each for each in sources]
            saved_as = Path(f"{os.path.relpath(path, root)}.npz")
            items[saved_as] = FileRun(path, together, saved_as)
    return list(items.values())


def _files_in(folder: Path, output: Path | None) -> list[Path]:
    """At any depth, by name, without hidden ones and without what an earlier run saved."""
    saved = output and os.path.realpath(output)
    if saved == os.path.realpath(folder):
        raise OptionError(f"--output needs a folder other than {folder}, or the next run would read the outputs")
    found, skipped, readable = [], Counter[str](), PICTURE_SUFFIXES | ARRAY_SUFFIXES

    def unlisted(error: OSError) -> None:
        found.append(Path(error.filename))  # Reading it fails in its turn, like any bad file.

    for parent, folders, files in os.walk(folder, onerror=unlisted):
        folders[:] = [name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) != saved]
        skipped.update("linked folders" for name in folders if Path(parent, name).is_symlink())
        for path in (Path(parent, name) for name in files if name[0] != "."):
            if path.suffix.lower() in readable:
                found.append(path)
            else:
                skipped[path.suffix.lower() or "no suffix"] += 1
    if skipped:
        note(f"Skipped {counted(skipped.total(), 'entry', 'entries')} of {folder}: {', '.join(sorted(skipped))}")
    if not found:
        raise InputError(f"{folder} has no pictures, .npy or .npz files")
    return sorted(found)
