"""How slow work reports its advance."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the activity ("compiling", "tuning"), the steps done and the steps in all."""


def silent(activity: str, done: int, total: int) -> None:
    """Report nothing."""
