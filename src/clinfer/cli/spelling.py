"""Quantities, as a person would write them."""

from collections.abc import Sequence


def shape(extents: Sequence[int | str] | None) -> str:
    return "[any shape]" if extents is None else f"[{', '.join(map(str, extents))}]"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def duration(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:.1f} s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def schedule(text: str, tuned: bool) -> str:
    return f"{text} (tuned)" if tuned else text
