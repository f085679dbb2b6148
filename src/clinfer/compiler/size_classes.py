"""Size classes: the few ranges of size for which a model is compiled apart, each with schedules that suit it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

OTHER_TYPICAL = 128
"""Of a free dimension that takes no part in choosing the class, such as the length of a cache or a count from data."""
TYPICAL_FRAME = {1: 720, 2: 1280}
"""By axis. A frame's height and width take no part in choosing the class either."""
LONG = 4096
"""Beyond this, a sequence is a signal rather than text."""

CacheState = Literal["empty", "filled"] | None
"""Of a decoder's keys and values. None for any other model."""


class SizeClass(NamedTuple):
    """A range of sizes.

    Up to `most` in the product of the free extents, schedules suit a batch of `batch`, each of size `item`.
    """

    most: float
    batch: int
    item: int


_BATCHES = (SizeClass(1, 1, 1), SizeClass(8, 4, 1), SizeClass(64, 32, 1), SizeClass(math.inf, 256, 1))
_SEQUENCES = (SizeClass(1, 1, 1), SizeClass(48, 1, 24), SizeClass(384, 2, 96), SizeClass(math.inf, 8, 128))
_WIDE_SEQUENCES = (SizeClass(1, 1, 1), SizeClass(256, 1, 128), SizeClass(1536, 2, 256), SizeClass(math.inf, 16, 256))
"""A large GPU takes no longer over 128 tokens than over 24, and is not full before some thousands."""
_PICTURES = (
    SizeClass(1, 1, 1),
    SizeClass(128**2, 1, 96**2),
    SizeClass(512**2, 1, 320**2),
    SizeClass(math.inf, 1, 768**2),
)
_SIGNAL = SizeClass(math.inf, 1, 65536)


def is_batch(name: str, axis: int, rank: int) -> bool:
    """A guess, which costs only speed if it is wrong."""
    name = name.lower()
    return "batch" in name or (axis == 0 and rank > 1 and not any(each in name for each in ("seq", "time", "len")))


def size_class(
    batch: Sequence[int],
    others: Sequence[int],
    typical_length: int | None = None,
    cache: CacheState = None,
    wide: bool = False,
) -> SizeClass:
    """From the free extents of a model's first input. Given formulas, it records the class's bounds as guards.

    An empty cache is compiled apart, and comes once in a sequence. So it has one class, and a filled one has three.
    `wide` is for a GPU whose products take 64 rows at a time, on each of a hundred compute units.
    """
    if len(others) == 1 and not typical_length and others[0] > LONG:
        return _SIGNAL
    classes: Sequence[SizeClass] = (_BATCHES, _SEQUENCES, _PICTURES)[min(len(others), 2)]
    if typical_length:
        classes = _SEQUENCES[0], SizeClass(math.inf, 1, typical_length)
    elif cache:
        classes = *classes[:2], classes[2]._replace(most=math.inf)
    elif wide and classes is _SEQUENCES:
        classes = _WIDE_SEQUENCES
    if cache == "empty":
        return classes[-1]
    volume = math.prod([*batch, *others])
    return next(each for each in classes if _within(volume, each.most))


def _within(volume: int, most: float) -> bool:
    return most == math.inf or volume <= int(most)


def typical_extents(chosen: SizeClass, batches: int, others: int) -> tuple[int, int]:
    """For a free extent that counts the batch, and for any other."""
    item = chosen.item * (1 if batches else chosen.batch)
    return round(chosen.batch ** (1 / max(batches, 1))), round(item ** (1 / max(others, 1)))
