"""A CPU's chain, which the calling thread runs with the driver's threads as helpers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from core.harness import Rig, Sketch, Way, assert_close

from clinfer.diagnosis.series import network
from clinfer.graph import evaluate
from clinfer.runtime import crew
from clinfer.runtime.recording import ProfileRecorder, Recorder


@pytest.fixture
def planned(context_on):
    rig, sketch = Rig(context_on("cpu"), Way("cpu")), Sketch()
    graph = sketch.graph(network(sketch))
    first, plan = rig.run(graph, sketch.feeds)
    assert_close(first["y0"], evaluate(graph, sketch.feeds)["y0"], 1e-4)
    return rig, plan, sketch.feeds, first["y0"]


def test_helpers_may_come_late_leave_or_never_come(planned, monkeypatch):
    _, plan, feeds, wanted = planned
    for pause in np.random.default_rng(0).uniform(0, 0.004, 100):
        time.sleep(pause)
        np.testing.assert_array_equal(plan.run(feeds, Recorder())["y0"], wanted)
    monkeypatch.setattr(crew.Crew, "summon", lambda *arguments: None)
    time.sleep(0.05)
    np.testing.assert_array_equal(plan.run(feeds, Recorder())["y0"], wanted)


def test_plans_take_turns_with_one_crew(planned):
    rig, plan, feeds, wanted = planned
    sketch = Sketch()
    other_wanted, other = rig.run(sketch.graph(sketch.apply("tanh", sketch.floats(300, 500))), sketch.feeds)
    for _ in range(200):
        np.testing.assert_array_equal(plan.run(feeds, Recorder())["y0"], wanted)
        np.testing.assert_array_equal(other.run(sketch.feeds, Recorder())["y0"], other_wanted["y0"])


def test_inputs_are_read_where_they_lie_at_any_alignment(context_on):
    rig, sketch = Rig(context_on("cpu"), Way("cpu")), Sketch()
    graph = sketch.graph(sketch.matmul(sketch.floats(40, 64), sketch.weights(64, 32)))
    wanted, plan = rig.run(graph, sketch.feeds)
    for shift in (1, 4, 8, 36):
        moved = np.ndarray((40, 64), np.float32, np.empty(40 * 64 * 4 + 64, np.uint8), shift)
        moved[...] = sketch.feeds["x0"]
        np.testing.assert_array_equal(plan.run({"x0": moved}, Recorder())["y0"], wanted["y0"])


def test_an_interrupted_profile_leaves_the_plan_usable(planned, monkeypatch):
    rig, plan, feeds, wanted = planned
    recorder, readings = ProfileRecorder(rig.context), iter(range(6))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(time, "perf_counter_ns", lambda: next(readings))
        plan.run(feeds, recorder)
    np.testing.assert_array_equal(plan.run(feeds, Recorder())["y0"], wanted)


def test_busy_sessions_leave_the_driver_to_others(context_on):
    """Helpers that stayed for as long as their session was busy would, between them, hold all its threads."""
    context, enough = context_on("cpu"), threading.Event()
    sketch = Sketch()
    graph = sketch.graph(network(sketch))
    plans = [Rig(context, Way("cpu")).run(graph, sketch.feeds)[1] for _ in range(3)]

    def keep_running(plan):
        while not enough.is_set():
            plan.run(sketch.feeds, Recorder())

    def use_the_driver():
        queue, buffer, out = context.new_queue(), context.upload(np.arange(9)), np.empty(9, int)
        for _ in range(50):
            queue.read(buffer, out)
        return out.tolist()

    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(keep_running, plan) for plan in plans]
        try:
            assert pool.submit(use_the_driver).result(timeout=60) == list(range(9))
        finally:
            enough.set()
    assert [each.result() for each in runs] == [None] * 3
