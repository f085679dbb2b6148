"""Other runtimes, as oracles and as rivals. Each is imported only when it is asked for."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from checks import Outputs, Runner
from model_cache import Feeds

__all__ = ["litert", "onnxruntime", "onnxruntime_session", "openvino", "oracle", "tinygrad"]


def oracle(path: Path, feeds: Feeds) -> Outputs:
    """The outputs of the model's own runtime. For quantized TFLite models, those of its reference kernels."""
    if path.suffix == ".onnx":
        return onnxruntime(path, feeds)()
    from ai_edge_litert.interpreter import Interpreter

    quantized = any(tensor["dtype"] in (np.int8, np.uint8) for tensor in Interpreter(str(path)).get_tensor_details())
    return litert(path, feeds, reference=quantized)()


def onnxruntime_session(path: Path, threads: int = 0) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime(path: Path, feeds: Feeds, threads: int = 0) -> Runner:
    session = onnxruntime_session(path, threads)
    return lambda: session.run(None, feeds)


def litert(path: Path, feeds: Feeds, threads: int = 1, *, reference: bool = False) -> Runner:
    """With XNNPACK, unless the reference kernels are asked for."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    inputs = [(detail["index"], feeds[detail["name"]]) for detail in interpreter.get_input_details()]
    for index, array in inputs:
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run() -> Outputs:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def openvino(path: Path, feeds: Feeds, threads: int) -> Runner:
    """With fixed shapes, which it runs faster, and in fp32, which is not its default on processors with bf16."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing it reports usage statistics.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Or it takes fewer threads than the others.
        "ENABLE_CPU_PINNING": False,  # Or it pins the calling thread, which the others share.
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True).to_tuple()


def tinygrad(path: Path, feeds: Feeds) -> Runner:
    """Untuned, on the OpenCL device of its own choice, replayed by its JIT."""
    os.environ["DEV"] = "CL"
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    model = OnnxRunner(path)
    replay = TinyJit(lambda **inputs: [output.realize() for output in model(inputs).values()], prune=True)

    def run() -> Outputs:
        return [output.numpy() for output in replay(**{name: Tensor(array).realize() for name, array in feeds.items()})]

    for _ in range(2):  # One run to compile, and one to record.
        run()
    return run
