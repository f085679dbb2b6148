"""Chooses between a pipeline and plain runs for a stream. A pipeline's commands take longer than a small model does."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from statistics import median
from typing import Generic, TypeVar

TRIAL, STRETCH = 16, 1024
"""The items that each way is timed on, and those that the quicker then takes."""
LONG_ITEM = 1e-3
"""In seconds. A pipeline that takes longer is waiting for the device, and plain runs could only be slower."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Way = Callable[[Iterator[_Item]], Iterator[_Result]]


class _Producer(Generic[_Item]):
    """A stream's items, and the time that went into making them."""

    def __init__(self, items: Iterator[_Item]) -> None:
        self._items, self.seconds, self.has_ended = items, 0.0, False

    def some(self, count: int) -> Iterator[_Item]:
        start = time.perf_counter()
        for item in itertools.islice(self._items, count * (not self.has_ended)):
            self.seconds += time.perf_counter() - start
            yield item
            count, start = count - 1, time.perf_counter()
        self.has_ended |= count > 0


def by_the_quicker(items: Iterator[_Item], piped: Way[_Item, _Result], plain: Way[_Item, _Result]) -> Iterator[_Result]:
    producer = _Producer(items)
    while not producer.has_ended:
        in_pipeline = yield from _tried(piped, producer)
        is_plain = in_pipeline < LONG_ITEM and (yield from _tried(plain, producer)) < in_pipeline
        yield from (plain if is_plain else piped)(producer.some(STRETCH))


def _tried(way: Way[_Item, _Result], producer: _Producer[_Item]) -> Generator[_Result, None, float]:
    """The results of some items. It returns the time for one, without the producer's and the reader's."""
    times, start = [], time.perf_counter() - producer.seconds
    for result in way(producer.some(TRIAL)):
        times.append(time.perf_counter() - producer.seconds - start)
        yield result
        start = time.perf_counter() - producer.seconds
    return median(times or [0.0])
