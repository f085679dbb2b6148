"""Ctrl-C: as a real signal, and as a KeyboardInterrupt raised at chosen lines."""

import itertools
import linecache
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from running.children import last_words, started
from running.lookup_model import MODEL, assert_answers, item

import clinfer

PACKAGE = str(Path(clinfer.__file__).parent)
STATEFUL = tuple(f"{PACKAGE}/{name}" for name in ("session", "engine", "runtime", "opencl", "tuning"))


def traced(action, visit):
    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE):
            return None
        # At these a tracer can slip past the release of a `with` block's lock, where no signal can.
        text = linecache.getline(file, frame.f_lineno).lstrip()
        if event == "line" and not text.startswith(("with ", "try:")):
            visit((file, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


def lines_of(action):
    lines = {}
    traced(action, lines.setdefault)
    return list(lines)


def interrupted(action, line):
    """Whether the action came to the line."""

    def visit(place):
        if place == line:
            raise KeyboardInterrupt

    try:
        traced(action, visit)
    except KeyboardInterrupt:
        return True
    return False


def check_lines(trial, choose):
    """`trial` takes a function, to which it hands the action, and then checks that all is well."""
    lines, hits = [], []
    for _ in range(2):  # The first time compiles.
        trial(lambda action: lines.append(lines_of(action)))
    for line in choose(lines[-1]):
        try:
            trial(lambda action, line=line: hits.append(interrupted(action, line)))
        except BaseException as error:
            error.add_note(f"after an interrupt at {line}")
            raise
    print(f"{sum(hits)} interrupts among {len(lines[-1])} lines")
    assert sum(hits) > len(hits) / 2


def sample(count):
    """Mostly of the code that keeps state."""

    def choose(lines):
        stateful, chance = [line for line in lines if line[0].startswith(STATEFUL)], random.Random(0)
        return chance.sample(stateful, min(count, len(stateful))) + chance.sample(lines, count // 4)

    return choose


@pytest.mark.parametrize(
    "use",
    [
        "wrong index",
        "stream",
        "rerun",
        *(pytest.param(use, marks=pytest.mark.slow) for use in ("run", "profile", "on device")),
    ],
)
def test_at_every_line_of_a_run(open_session, use):
    def wrong_index():
        with suppress(clinfer.InputError):
            session.run(item(1, 200) | {"ids": np.array([5])})

    def trial(during):
        if use == "rerun":
            [actions["run"]() for _ in range(3)]
        else:
            session._rerun = session._latest = None
        during(actions[use])
        assert_answers(session, item(next(numbers), 200))

    actions = {
        "run": lambda: session.run(item(1, 200)),
        "rerun": lambda: session.run(item(1, 200)),
        "wrong index": wrong_index,
        "profile": lambda: session.profile(item(1, 200)),
        "on device": lambda: session.run(item(1, 200), on_device=True),
        "stream": lambda: list(session.stream([item(1, 200)] * 4)),
    }
    numbers = itertools.count()
    with open_session(MODEL) as session:
        check_lines(trial, list)


def of_the_arena(lines):
    return [line for line in lines if line[0].endswith(("arena.py", "on_device.py"))]


@pytest.mark.parametrize(
    "choose",
    [sample(8), *(pytest.param(each, marks=pytest.mark.slow) for each in (sample(80), of_the_arena))],
    ids=["few", "many", "arena"],
)
def test_while_loading_compiling_and_outgrowing_the_arena(open_session, choose):
    def trial(during):
        def action():
            sessions.append(open_session(MODEL))
            for rows in (6, 6, 200, 200, 6):
                sessions[0].run(item(1, rows))

        sessions = []
        during(action)
        with sessions[0] if sessions else open_session(MODEL) as session:
            for rows in (6, 200):
                assert_answers(session, item(2, rows))

    check_lines(trial, choose)


@pytest.mark.slow
def test_while_tuning_and_compiling(context, tmp_path):
    def trial(during):
        file = tmp_path / f"{next(numbers)}.csv"
        with clinfer.Session(MODEL, context.device, tuning="rapid", tuning_budget=0.05, tuning_file=file) as session:
            during(lambda: session.run(item(1)))
            assert_answers(session, item(2))
            session.tuner.tune([])
        assert "fatal" not in file.read_text()

    numbers = itertools.count()
    check_lines(trial, sample(12))


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("chained", [True, False])
def test_real_signals(context, tmp_path, chained):
    code = """
import contextlib, signal
session = Session("model.onnx", int(sys.argv[1]), chain_kernels=sys.argv[2] == "True")
signal.signal(signal.SIGINT, signal.default_int_handler)
wrong, digests = {"x": np.ones((6, 200), "f4"), "ids": np.array([5])}, set()
# Python drops an interrupt that comes as an import ends, so all imports come first.
with contextlib.suppress(clinfer.InputError):
    session.run(wrong)
digest(session)
signal.alarm(120)
for turn in range(100):
    try:
        say("ready")
        while True:
            try:
                session.run(wrong)
            except clinfer.InputError:
                pass
    except KeyboardInterrupt:
        digests.add(digest(session))
say(digests == {digest(Session("model.onnx", session.context, chain_kernels=sys.argv[2] == "True"))})
"""
    chance = random.Random(0)
    with started(tmp_path, code, context.device.index, chained) as child:
        for _ in range(100):
            assert child.stdout.readline() == "ready\n"
            time.sleep(chance.uniform(0.002, 0.01))
            child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "True\n" and not last_words(child)
