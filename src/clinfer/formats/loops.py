"""Ends the loops that would not end by themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from clinfer.formats.model import Values
from clinfer.graph.limits import MAX_ROUNDS, RESHAPING_ROUND, within

_NAME = ""
"""Of the count among a body's values. No tensor there has it."""


class Rounds:
    """The count that a loop shares with all the loops inside it."""

    def __init__(self) -> None:
        self._taken = 0

    @classmethod
    def among(cls, values: Values) -> Rounds:
        """That of the loop whose body has these values, or a new one."""
        rounds = values.get(_NAME)
        return rounds if isinstance(rounds, Rounds) else cls()

    def as_values(self) -> Values:
        return {_NAME: self}

    def take(self, count: int = 1) -> None:
        self._taken += max(count, 0)
        within(self._taken, MAX_ROUNDS, "the rounds of a loop")

    def note_shapes(self, before: Sequence[Any], after: Sequence[Any]) -> None:
        pairs = zip(before, after, strict=False)
        if any(getattr(old, "shape", None) != getattr(new, "shape", None) for old, new in pairs):
            self.take(RESHAPING_ROUND - 1)
