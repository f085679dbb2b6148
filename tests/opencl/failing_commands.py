"""For a child with failing_commands.c preloaded: fails each command of each use in turn, and prints what came of it."""

import ctypes
import dataclasses
import gc
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from onnx import parser

from clinfer import DeviceError, Session
from clinfer.opencl import Context, DeviceArray, Launch, select_device

countdown = ctypes.c_int.in_dll(ctypes.CDLL(None), "countdown")
X = np.ones((4, 8), np.float32)
MODEL = parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    model (float[4, 8] x) => (float[4, 8] y) { t = Softmax<axis = 1>(x)  y = Softmax<axis = 0>(t) }
""").SerializeToString()


def of_session(use, **options):
    def prepare(context):
        session = Session(MODEL, context, **options)
        for _ in range(2):  # The second run has staging memory.
            session.run({"x": X})
        given = DeviceArray(context.upload(X), X.shape, X.dtype)
        return lambda: use(session, given)

    return prepare


def of_queue(use):
    def prepare(context):
        buffer = context.upload(X)
        kernel = context.program("__kernel void clear(__global float* x) { *x = 0; }").kernel("clear").bind(buffer)
        return lambda: use(context, buffer, Launch(kernel, (1,), (1,)))

    return prepare


def streamed(session, given):
    def refuse(nbytes):
        raise DeviceError("no staging memory, since a failure to map it is passed over")

    session.context.pinned = refuse
    return list(session.stream([{"x": X}, {"x": given}]))


def read(context, buffer, launch):
    context.queue.fill(buffer, 0)
    context.queue.run([launch] * 3)
    context.queue.read(buffer, X.copy())


def last_launch(context, buffer, launch):
    countdown.value += 2  # The first two have no event to fail.
    context.queue.run([launch] * 3, check_each=False)
    context.queue.wait()


def mapped(context, buffer, launch):
    with context.queue.mapped(buffer, "write") as memory:
        memory[:] = 0
    context.queue.run([launch])
    with context.queue.mapped(buffer, "read"):
        countdown.value = -2 if countdown.value >= 0 else -1  # Nothing waits for the unmapping that follows.


def event(context, buffer, launch):
    context.queue.write(buffer, X, blocking=False)
    context.queue.dispatch(launch.kernel, (1,), (1,), event=True).wait()


def other_thread(context, buffer, launch):
    context.queue.run([launch])
    with ThreadPoolExecutor(1) as pool, suppress(DeviceError):
        pool.submit(context.queue.wait).result()
    context.queue.wait()


USES = {
    "run": of_session(lambda session, given: session.run({"x": X}), chain_kernels=False),
    "on_device": of_session(lambda session, given: session.run({"x": given}, on_device=True), chain_kernels=False),
    "chained": of_session(lambda session, given: session.run({"x": given}, on_device=True)),
    "stream": of_session(streamed, chain_kernels=False),
    "profile": of_session(lambda session, given: session.profile({"x": X}), chain_kernels=False),
    "read": of_queue(read),
    "last_launch": of_queue(last_launch),
    "mapped": of_queue(mapped),
    "event": of_queue(event),
    "other_thread": of_queue(other_thread),
    "timed": of_queue(lambda context, buffer, launch: context.profiling_queue().time_ns([launch] * 3)),
    "pinned": of_queue(lambda context, buffer, launch: context.pinned(64).array),
}


def outcomes(prepare):
    # As if it had memory of its own, so that transfers are staged and streams take two queues.
    device = dataclasses.replace(select_device("cpu"), shares_host_memory=False)
    for spared in itertools.count():
        with Context(device) as context:
            use = prepare(context)
            gc.collect()  # Of earlier trials, whose memory would otherwise be unmapped in the middle of this one.
            countdown.value = spared
            try:
                kept = use()
            except DeviceError as error:
                yield str(error)
                continue
            left, countdown.value = countdown.value, -1
            del kept
            if left != -1:
                return
            yield "unseen"


if __name__ == "__main__":
    print(json.dumps({name: list(outcomes(prepare)) for name, prepare in USES.items()}))
