"""Tuning real kernels."""

import subprocess
import sys

import numpy as np
import pytest

from clinfer.errors import OptionError
from clinfer.opencl import Context, ProgramCache
from clinfer.tuning import Choice, KernelTask, Tuner

SOURCE = """__kernel void add(__global const float *x, __global float *y) {
    const int i = get_global_id(0);
#if WAY == 0
    volatile float slow = 0;
    for (int k = 0; k < 5000; k++) slow += 1;
    y[i] += x[i] + slow - 5000;
#elif WAY == 1
    y[i] += x[i];
#elif WAY == 3
    does not compile
#endif
}"""
X = np.arange(64, dtype=np.float32)


def adding(context, **options):
    options = {"defines": {"WAY": [0, 2, 3, 1]}, "outputs": [1]} | options
    return KernelTask(context, SOURCE, "add", items=(64,), arguments=[X, X], **options)


def test_the_fastest_right_variant_wins_and_runs(tmp_path):
    with Context(cache=ProgramCache(tmp_path / "programs")) as context:
        task, tuner = adding(context, group_sizes=[(4,)]), Tuner(context, tmp_path / "t.csv", mode="update")
        (result,) = tuner.tune([task])
        assert result.choice == tuner.lookup(task.key) == Choice((4, 1, 1), "WAY=1")
        assert [choice.schedule for choice, _ in result.skipped] == ["WAY=2", "WAY=3"]
        assert context.cache.usage().entries == 0
        y, out = context.upload(X), np.empty_like(X)
        context.queue.run([task.launch(result.choice, context.upload(2 * X), y)])
        context.queue.read(y, out)
        np.testing.assert_array_equal(out, 3 * X)


def test_only_a_guarded_kernel_gets_groups_that_overhang():
    def sizes(guarded):
        task = KernelTask(context, "", "k", items=(12,), arguments=[X], outputs=[0], guarded=guarded)
        return {choice.group_size[0] for choice in task.candidates(task.default)}

    with Context(cache=None) as context:
        assert (sizes(False), sizes(True)) == ({1, 2, 4}, {1, 2, 4, 8, 16})


def test_only_what_was_offered_is_accepted_from_a_file():
    with Context(cache=None) as context:
        stored = [(4, "WAY=1"), (5, "WAY=1"), (4, "WAY=7"), (4, "WAY=1 NEW=2"), (4, "")]
        accepted = [adding(context).accepts(Choice((size, 1, 1), schedule)) for size, schedule in stored]
    assert accepted == [True, False, False, False, False]


def test_mistakes_are_refused():
    with Context(cache=None) as context:
        for options in ({"outputs": [2]}, {"outputs": []}, {"defines": {"WAY": []}}, {"group_sizes": [(5,)]}):
            with pytest.raises(OptionError):
                adding(context, **options)
        with pytest.raises(OptionError, match="no schedule"):
            adding(context).launch(Choice((4, 1, 1), "WAY=1 -I/somewhere"))


def test_a_candidate_that_killed_the_process_is_skipped_next_time(tmp_path):
    code = """
import os, sys, numpy as np
from clinfer.opencl import Context
from clinfer.tuning import KernelTask, Tuner

class Deadly(KernelTask):
    def prepare(self, choice):
        return os._exit(9) if choice.group_size[0] == 2 else super().prepare(choice)

context = Context(cache=None)
source = "__kernel void one(__global int *x) { x[get_global_id(0)] = 1; }"
task = Deadly(context, source, "one", items=(2,), arguments=[np.int32([0, 0])], outputs=[0], group_sizes=[(1,), (2,)])
print(Tuner(context, sys.argv[1], mode="update").tune([task])[0].skipped)
"""
    command = [sys.executable, "-c", code, tmp_path / "t.csv"]
    first, second = (subprocess.run(command, capture_output=True, text=True, timeout=120) for _ in range(2))
    assert (first.returncode, second.returncode) == (9, 0), second.stderr
    assert "died" in second.stdout and not list(tmp_path.glob("*trying*"))
