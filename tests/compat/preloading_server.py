"""Opens sessions and then forks its workers, as gunicorn's --preload does. Prints what it saw as JSON."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np

import clinfer
import clinfer.compat.onnxruntime as ort

OPENCL = "OpenCLExecutionProvider"
folder, forking = Path(sys.argv[1]), multiprocessing.get_context("fork")
feeds = {"x": np.load(folder / "x.npy")}
os.chdir(folder)

threads = ort.SessionOptions()
threads.intra_op_num_threads = 1
sessions = [
    ort.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"]),
    ort.InferenceSession("model.onnx", threads, ort.get_available_providers()),
    ort.InferenceSession("model.onnx", providers=[(OPENCL, {"device": "cpu"})]),
    ort.InferenceSession("model.onnx", providers=[(OPENCL, {"backends": "reference"})]),
]
report = {"available": ort.get_available_providers(), "device": ort.get_device(), "refused": []}
report["in_use"] = sessions[0].get_providers()
for model, options in ("x.npy", {}), ("model.onnx", {"precision": "fp8"}), ("model.onnx", {"device": "abacus"}):
    try:
        ort.InferenceSession(model, providers=[(OPENCL, options)])
    except clinfer.Error as error:
        report["refused"].append(type(error).__name__)
os.unlink("model.onnx")
os.chdir("/")


def serve(name):
    np.save(folder / name, [session.run(None, feeds)[0] for session in sessions])


def come_too_late():
    try:
        serve("late")
    except clinfer.Error as error:
        (folder / "late").write_text(str(error))


def in_worker(function, *arguments):
    worker = forking.Process(target=function, args=arguments)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


in_worker(serve, "first")
in_worker(serve, "second")
serve("parent")
in_worker(come_too_late)
print(json.dumps(report | {"too_late": (folder / "late").read_text()}))
