"""Quantizes full-size models of the benchmark set with ONNX Runtime's quantizer, into the user's cache."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

from model_cache import BenchmarkModel, fill_cache
from models import MODELS

__all__ = ["QUANTIZED", "quantized"]

Form = Literal["qdq", "qlinear", "dynamic"]
SAMPLES_A_BATCH = 4
PER_CHANNEL_OPSET = 13
"""The first in which DequantizeLinear has an axis."""


def quantized(source: BenchmarkModel, form: Form, *, batches: int = 8, only_products: bool = False) -> BenchmarkModel:
    """`source` in 8 bits, calibrated on `batches` batches.

    `only_products` quantizes just the operands of MatMuls by weights. A transformer's outliers ruin 8-bit results.
    """

    def write(path: Path) -> None:
        import onnx
        from onnxruntime import quantization

        # The range is reduced because without VNNI, ONNX Runtime's sums of 8-bit products saturate: it is no oracle.
        if form == "dynamic":
            quantization.quantize_dynamic(source.path(), path, reduce_range=True)
            return
        model = onnx.load(source.path())
        if next(each.version for each in model.opset_import if not each.domain) < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        weights = {each.name for each in model.graph.initializer}
        products = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
        samples = (source.feeds(SAMPLES_A_BATCH, 100 + batch) for batch in range(batches))
        qdq = form == "qdq"
        quantization.quantize_static(
            model,
            path,
            SimpleNamespace(get_next=lambda: next(samples, None)),
            quant_format=quantization.QuantFormat.QDQ if qdq else quantization.QuantFormat.QOperator,
            activation_type=quantization.QuantType.QInt8 if qdq else quantization.QuantType.QUInt8,
            per_channel=qdq,
            reduce_range=True,
            nodes_to_quantize=products if only_products else None,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"] * only_products},
        )

    twin = source.seeded_twin and quantized(source.seeded_twin, form, batches=batches, only_products=only_products)
    return BenchmarkModel(f"{source.name}-{form}", "onnx", write, source.make_feeds, seeded_twin=twin)


def _minilm() -> BenchmarkModel:
    """Always seeded. With the published weights, ONNX Runtime's own levels differ by 8%, so nothing can be checked."""
    seeded = quantized(MODELS["minilm"], "qdq", batches=2, only_products=True).seeded_twin
    assert seeded
    return replace(seeded, name="minilm-qdq")


QUANTIZED: dict[str, BenchmarkModel] = {
    model.name: model
    for model in [
        quantized(MODELS["mobilenetv2"], "qdq", batches=2),
        quantized(MODELS["resnet50"], "qdq", batches=2),
        _minilm(),
    ]
}

if __name__ == "__main__":
    fill_cache(QUANTIZED, __doc__)
