"""What the formats' control flow shares: the way back from the device to the host, and the count of rounds there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from clinfer.errors import Error, LimitError
from clinfer.formats.model import NotComputedYet, Values
from clinfer.graph import Builder
from clinfer.graph.limits import Rounds

ROUNDS = ""
"""The name of a loop's `Rounds` among its body's values. No tensor there has it."""

log = logging.getLogger("clinfer")


class NeedsHost(NotComputedYet):
    """This loop or branch has no form on the device, so the host must drive it. The message says why."""


@contextmanager
def on_device(b: Builder) -> Iterator[None]:
    """Turns a failure to trace a loop or branch into NeedsHost. A fault in a body shows again if the host runs that."""
    layers = b.layers
    try:
        with b.scope():
            yield
    except LimitError:
        raise
    except (NotComputedYet, Error) as error:
        reason = str(error) or "a shape in it depends on data"
        log.debug("%s cannot be traced for the device: %s", ", ".join(map(str, layers)), reason)
        raise NeedsHost(reason) from error


def rounds_among(values: Values) -> Rounds:
    """That of the loop whose body has these values, or a new one."""
    rounds = values.get(ROUNDS)
    return rounds if isinstance(rounds, Rounds) else Rounds()
