"""Sharing a session between threads, `close` and `fork` at awkward moments, and repeating bit for bit."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from running.children import PATIENCE, said_by
from running.lookup_model import MODEL, assert_answers, item

import clinfer


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(8) as pool:
        yield pool
    sys.setswitchinterval(interval)


def bits(session, feeds):
    return session.run(feeds)["y"].tobytes()


@pytest.mark.parametrize("rows", [[6], [6, 1, 33, 7, 200]], ids=["one shape", "changing shapes"])
def test_eight_threads_get_the_bits_of_one(open_session, pool, rows):
    """The threads come first, so they also race to compile."""
    items = [item(number, rows[number % len(rows)]) for number in range(400)]
    with open_session(MODEL) as session:
        together = list(pool.map(lambda feeds: bits(session, feeds), items))
        assert together == [bits(session, feeds) for feeds in items]
        for feeds in items[: len(rows)]:
            assert_answers(session, feeds)


def test_eight_threads_stream_through_one_session(open_session, pool):
    def streamed(_):
        return [outputs["y"].tobytes() for outputs in session.stream(items)]

    items = [item(number, 200) for number in range(12)]
    with open_session(MODEL) as session:
        assert list(pool.map(streamed, range(8))) == [[bits(session, feeds) for feeds in items]] * 8


def test_sessions_come_and_go_on_one_context(open_session, pool):
    def lifetime(_):
        with open_session(MODEL) as session:
            return [bits(session, item(number)) for number in range(20)]

    assert list(pool.map(lifetime, range(16))) == [lifetime(0)] * 16


@pytest.mark.parametrize("streaming", [False, True])
def test_closing_under_running_threads_gives_each_a_closed_error(open_session, pool, streaming):
    def until_closed():
        with pytest.raises(clinfer.ClosedError):
            endless = iter(lambda: feeds, None)
            for count, outputs in enumerate(session.stream(endless) if streaming else map(session.run, endless)):
                assert outputs["y"].tobytes() == wanted
                if count == 3:
                    under_way.release()

    session, feeds, under_way = open_session(MODEL), item(0, 200), threading.Semaphore(0)
    wanted = bits(session, feeds)
    jobs = [pool.submit(until_closed) for _ in range(8)]
    try:
        assert all(under_way.acquire(timeout=PATIENCE) for _ in jobs)
    finally:
        session.close()
    for job in jobs:
        job.result(PATIENCE)


@pytest.mark.slow
def test_results_repeat_from_process_to_process(context, tmp_path):
    """Compiled afresh, then loaded from the cache, with sets in another order."""
    code = "session = Session('model.onnx', int(sys.argv[1])); say(*{digest(session) for _ in range(200)})"
    first, second = (
        said_by(tmp_path, code, context.device.index, XDG_CACHE_HOME=tmp_path, PYTHONHASHSEED=seed) for seed in (1, 2)
    )
    assert first == second and len(first[0].split()) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("configuration", ["in place", pytest.param("discrete", marks=pytest.mark.slow)])
def test_a_forked_child_is_refused_at_once_and_harms_nobody(context, tmp_path, configuration):
    """Each fork happens while another thread is running, and the child ends as any program does."""
    code = """
import dataclasses, faulthandler, gc, itertools, pickle, signal, threading
from clinfer.opencl import select_device
device = select_device(int(sys.argv[1]))
if sys.argv[2] == "discrete":
    device = dataclasses.replace(device, shares_host_memory=False)
session = Session("model.onnx", device, chain_kernels=sys.argv[2] == "in place")
on_host = Session("model.onnx", backends=["reference"])
large = FEEDS | {"x": np.ones((200, 200), "f4")}
stream = session.stream(itertools.repeat(large))
for _ in range(3):
    next(stream)
before = digest(session)
def keep_running():
    while not stop.is_set():
        session.run(large), on_host.run(FEEDS), running.set()
uses = (
    lambda: session.run(FEEDS), lambda: session.profile(FEEDS), lambda: next(stream), lambda: on_host.run(FEEDS),
    lambda: Session("model.onnx"), lambda: Session("model.onnx", device),
    lambda: Session("model.onnx", session.context), lambda: pickle.loads(pickle.dumps(session)).run(FEEDS),
)
for turn in range(4):
    running, stop, thread = threading.Event(), threading.Event(), threading.Thread(target=keep_running)
    thread.start(), running.wait()
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True), signal.alarm(40)
        for use in uses:
            try:
                use()
                sys.exit("no error")
            except clinfer.Error as error:
                assert "fork" in str(error), error
        digest(Session("model.onnx", backends=["reference"]))
        if turn % 2:
            session.close()
            del session, stream
            gc.collect()
        sys.exit(0)
    stop.set(), thread.join()
    say(os.waitpid(child, 0)[1])
next(stream)
say(digest(session) == before)
"""
    assert said_by(tmp_path, code, context.device.index, configuration) == ["0"] * 4 + ["True"]
