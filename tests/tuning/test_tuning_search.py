"""The tuner's decisions, on a simulated device whose times are known."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from clinfer.errors import DeviceError, OptionError, TuningFileError
from clinfer.opencl import Context
from clinfer.tuning import Choice, Tuner
from clinfer.tuning.measure import Bench, agree, typical_times


class Ladder:
    """Rung n takes `times[n]` µs, and offers only its neighbours. A time may be a function, or an error to raise."""

    def __init__(self, key, times, uses=1, wrong=(), reach=1):
        self.key = self.label = key
        self.times, self.uses, self.wrong, self.reach = times, uses, wrong, reach
        self.default, self.prepared, self.held = rung(0), [], False

    def candidates(self, best):
        at = int(best.schedule)
        return [rung(n) for n in range(len(self.times)) if abs(n - at) <= self.reach]

    def prepare(self, choice):
        n = int(choice.schedule)
        self.prepared.append(n)
        self.held = True
        time.perf_counter.now += 1  # A compile.
        if isinstance(self.times[n], BaseException):
            raise self.times[n]
        output = np.float32([1, 2, 3 + (n in self.wrong)])
        return SimpleNamespace(microseconds=self.times[n], reset=lambda: None, result=lambda: [output])

    def release(self):
        self.held = False


def rung(n):
    return Choice((1, 1, 1), str(n))


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def tuner(tmp_path, monkeypatch):
    def sample(bench, trial):
        nanoseconds = 1000 * (trial.microseconds() if callable(trial.microseconds) else trial.microseconds)
        return nanoseconds, nanoseconds

    monkeypatch.setattr(Bench, "sample", sample)
    with Context(cache=None) as context, monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", Clock())
        yield lambda mode="update", **options: Tuner(context, tmp_path / "t.csv", mode=mode, **options)


def test_the_search_climbs_and_the_next_tuner_only_looks_up(tuner):
    task = Ladder("a", [100, 80, 60, 40, 90, 10])
    (result,) = tuner().tune([task, Ladder("a", [1], uses=2)])
    assert (result.choice, result.speedup, result.tried, result.uses) == (rung(3), pytest.approx(2.5), 4, 3)
    assert not task.held and tuner().tune([task]) == []
    user = tuner("use")
    assert user.unused_rows == 1
    assert (user.lookup("a"), user.lookup("b")) == (rung(3), None)
    assert (user.hits, user.misses, user.unused_rows) == (1, 1, 0)


def test_wrong_and_failing_candidates_are_skipped(tuner):
    (result,) = tuner().tune([Ladder("a", [100, 1, DeviceError("no build"), 50], wrong=[1], reach=9)])
    assert result.choice == rung(3)
    assert [choice for choice, _ in result.skipped] == [rung(1), rung(2)]


@pytest.mark.parametrize("lucky_runs", [16, 47])
def test_a_lucky_candidate_does_not_beat_the_default(tuner, lucky_runs):
    luck = iter([10] * lucky_runs)
    (result,) = tuner().tune([Ladder("a", [100, lambda: next(luck, 120)])])
    assert result.choice == rung(0) and result.speedup == 1


def test_the_budget_goes_to_the_costliest_first(tuner):
    cheap, costly = Ladder("cheap", [200] * 99, reach=99), Ladder("costly", [100] * 99, uses=50, reach=99)
    first, second = tuner(level="exhaustive", budget=40).tune([cheap, costly])
    assert (first.label, first.level) == ("costly", "rapid") and first.tried > 3 * second.tried > 0
    assert time.perf_counter() <= 40


def test_what_the_budget_leaves_is_taken_up_next_time(tuner):
    tasks = [Ladder(key, [100, 50]) for key in "abcdef"]
    hasty = tuner(budget=5)
    done = [result.label for result in hasty.tune(tasks)]
    assert done and hasty.postponed and sorted(done + hasty.postponed) == list("abcdef")
    assert [result.label for result in tuner().tune(tasks)] == hasty.postponed


@pytest.mark.parametrize("budget", [0.5, 9, 20, 45])
def test_a_search_with_no_time_for_a_few_candidates_is_not_stored(tuner, budget):
    tasks = [Ladder(key, [100, 200, 200, 200, 50, *[200] * 20], reach=99) for key in "abcdefgh"]
    left = len(tasks)
    while left:
        hasty, began = tuner(budget=budget), time.perf_counter()
        results = hasty.tune(tasks)
        assert results and all(each.choice == rung(4) for each in results)
        assert len(results) == 1 or time.perf_counter() - began <= budget + 1
        assert len(hasty.postponed) == left - len(results) == len(tasks) - tuner("use").unused_rows
        left = len(hasty.postponed)
    assert [tuner("use").lookup(task.key) for task in tasks] == [rung(4)] * len(tasks)


def test_a_choice_that_the_task_no_longer_accepts_is_a_miss_until_tuned_again(tuner):
    tuner(level="exhaustive").tune([Ladder("a", [100, 90, 80])])
    task = Ladder("a", [100, 90])
    task.accepts = lambda choice: int(choice.schedule) < 2
    user = tuner("use")
    assert (user.lookup("a", task.accepts), user.hits, user.misses) == (None, 0, 1)
    tuner().tune([Ladder("b", [100, 90])])
    assert tuner("use").lookup("a") == rung(2)
    assert tuner().tune([task])[0].level == "rapid"
    assert tuner("use").lookup("a", task.accepts) == rung(1)


def test_a_higher_level_goes_on_from_the_stored_choice(tuner):
    tuner().tune([Ladder("a", [100, 90, 80])])
    task = Ladder("a", [100, 500, 80, 70])
    assert tuner(level="normal").tune([task])[0].choice == rung(3)
    assert tuner(level="rapid").tune([task]) == []


def test_ctrl_c_keeps_finished_results_and_blames_nobody(tuner):
    stopped = Ladder("second", [10, KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        tuner().tune([Ladder("first", [100, 50]), stopped])
    assert not stopped.held and tuner("use").lookup("first") == rung(1)
    assert tuner().tune([Ladder("second", [10, 5])])[0].choice == rung(1)


def test_a_candidate_that_breaks_the_device_is_not_tried_again(tuner):
    broken = []

    def run(breaks=False):
        if breaks or broken:
            broken.append(True)
            raise DeviceError("out of resources")
        return 100

    task = Ladder("a", [run, lambda: run(breaks=True), 50], reach=9)
    with pytest.raises(DeviceError, match="stopped working"):
        tuner().tune([task])
    broken.clear()
    assert tuner().tune([task])[0].choice == rung(2)


def test_use_mode_needs_its_file_and_never_writes(tuner, tmp_path):
    with pytest.raises(TuningFileError, match="does not exist"):
        tuner("use")
    (tmp_path / "t.csv").write_text("gemm;1;1;1\n")
    with pytest.raises(OptionError):
        tuner("use").tune([Ladder("a", [1])])
    assert tuner("use").unused_ids == ["gemm"] and [path.name for path in tmp_path.iterdir()] == ["t.csv"]


@pytest.mark.parametrize("options", [{"mode": "both"}, {"level": "fast"}, {"budget": 0}, {"budget": float("nan")}])
def test_bad_options(tuner, options):
    with pytest.raises(OptionError):
        tuner(**options)


def test_implausible_times_are_dropped():
    assert typical_times([[(-5, 1200), (1, 1200), (10**12, 1200), (1000, 1200), (1010, 1200)]]) == [1000]
    assert typical_times([[(0, 1200)], [(900, 1000)]]) == [1200, 1000]


def test_agreement():
    floats = np.float32([1, np.nan, np.inf, 1e30])
    assert agree([floats * np.float32(1.00001)], [floats], 1e-4)
    assert not agree([floats * np.float32(1.001)], [floats], 1e-4)
    assert not agree([np.float32([1, np.nan])], [np.float32([1, 2])], 1e-4)
    assert not agree([np.int32([10**6 + 1])], [np.int32([10**6])], 1e-4)


@pytest.mark.parametrize("is_gain", [True, False])
def test_winners_are_stored_only_once_they_are_confirmed_together(tuner, is_gain):
    tuning, asked = tuner(), []

    def confirm(winners):
        asked.append((winners, [tuner(mode="use").lookup(key) for key in "abc"]))
        return is_gain

    results = tuning._tune([Ladder("a", [90, 50]), Ladder("b", [80, 99]), Ladder("c", [70, 60, 30])], confirm)
    assert asked == [({"a": rung(1), "c": rung(2)}, [None, rung(0), None])]
    wanted = [rung(is_gain * n) for n in (1, 0, 2)]
    assert [tuner(mode="use").lookup(key) for key in "abc"] == [each.choice for each in results] == wanted
    assert any(each.speedup > 1 for each in results) == is_gain and not tuning.postponed
