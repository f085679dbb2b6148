"""Which way a stream takes, on a clock that only the ways, the producer and the reader move."""

import itertools
from types import SimpleNamespace

import pytest

from clinfer.runtime import stream_ways
from clinfer.runtime.stream_ways import STRETCH, TRIAL, by_the_quicker


def ways_taken(monkeypatch, count, **seconds):
    now = [0.0]
    monkeypatch.setattr(stream_ways, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def slowly(name, items):
        for item in items:
            now[0] += seconds.get(name, 0)
            yield item

    def way(name):
        return lambda items: ((name, item) for item in slowly(name, items))

    results = list(slowly("reader", by_the_quicker(slowly("producer", range(count)), way("piped"), way("plain"))))
    assert [item for _, item in results] == list(range(count))
    return [(name, len(list(run))) for name, run in itertools.groupby(name for name, _ in results)]


def test_plain_runs_take_over_where_they_are_quicker_and_are_tried_against_it_again(monkeypatch):
    taken = ways_taken(monkeypatch, 2 * TRIAL + STRETCH + 5, piped=4e-4, plain=3e-4, producer=0.1, reader=0.2)
    assert taken == [("piped", TRIAL), ("plain", TRIAL + STRETCH), ("piped", 5)]


def test_the_pipeline_comes_back_where_it_is_quicker(monkeypatch):
    assert ways_taken(monkeypatch, 100, piped=4e-4, plain=6e-4)[1:] == [("plain", TRIAL), ("piped", 100 - 2 * TRIAL)]


@pytest.mark.parametrize("count", [1, TRIAL, TRIAL + STRETCH, 3000])
def test_a_slow_model_stays_in_the_pipeline(monkeypatch, count):
    assert ways_taken(monkeypatch, count, piped=0.01) == [("piped", count)]
