"""Values that pass from one stage to the next."""

from __future__ import annotations

from typing import Any

from clinfer.formats.model import Values
from clinfer.graph import Constant

Carried = Constant | str | tuple["Carried", ...]
"""How a value outlives its stage: as a constant, by its name among the run's values, or as a sequence of those."""


def key_of(carried: Carried) -> object:
    if isinstance(carried, tuple):
        return tuple(map(key_of, carried))
    return carried.key if isinstance(carried, Constant) else carried


def names_in(carried: Carried) -> list[str]:
    if isinstance(carried, tuple):
        return [name for each in carried for name in names_in(each)]
    return [carried] if isinstance(carried, str) else []


def fetch(carried: Carried, values: Values) -> Any:
    if isinstance(carried, tuple):
        return [fetch(each, values) for each in carried]
    return carried.array() if isinstance(carried, Constant) else values[carried] if carried else None
