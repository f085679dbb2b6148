"""Fetches or exports the benchmark set into the user's cache, and prints where each model is."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from model_cache import BenchmarkModel, Feeds, cache_folder, fill_cache
from model_inputs import bert_tokens, normalised_pictures, pictures
from torch_export import Exporter, exported, network

__all__ = ["MODELS", "SHARED_MODELS", "BenchmarkModel", "mediapipe", "picture"]

SHARED_MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"
MEDIAPIPE_VERSION = "0.10.14"


def _minilm() -> BenchmarkModel:
    def download(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)

    text = {0: "batch_size", 1: "sequence_length"}
    twin = exported(
        "minilm-seeded",
        network("torch_networks", "minilm", seeded=True),
        bert_tokens,
        exporter="torchscript",
        inputs={"input_ids": text, "attention_mask": text, "token_type_ids": text},
        outputs={"last_hidden_state": text},
        opset=14,  # Layer norm and GELU are spelled out, as in the published file.
    )
    pretrained = network("torch_networks", "minilm", seeded=False)
    return BenchmarkModel("minilm", "onnx", download, bert_tokens, pretrained, twin)


def _classifier(builder: str, exporter: Exporter, *, pretrained: bool = True) -> BenchmarkModel:
    def export(name: str, **options: bool) -> BenchmarkModel:
        module, batch = network("torch_networks", builder, **options), {0: "batch"}
        return exported(
            name, module, normalised_pictures, exporter=exporter, inputs={"image": batch}, outputs={"logits": batch}
        )

    name = builder if exporter == "dynamo" else f"{builder}-{exporter}"
    if not pretrained:
        return export(name)
    return replace(export(name, seeded=False), seeded_twin=export(f"{name}-seeded", seeded=True))


def _mlperf_tiny(name: str, file: str, make_feeds: Callable[..., Feeds]) -> BenchmarkModel:
    return BenchmarkModel(name, "tflite", lambda path: shutil.copyfile(SHARED_MODELS / file, path), make_feeds)


def mediapipe(name: str, member: str, make_feeds: Callable[..., Feeds]) -> BenchmarkModel:
    def extract(path: Path) -> None:
        with zipfile.ZipFile(_mediapipe_wheel()) as wheel:
            path.write_bytes(wheel.read(f"mediapipe/modules/{member}.tflite"))

    return BenchmarkModel(name, "tflite", extract, make_feeds)


def _mediapipe_wheel() -> Path:
    wheel = cache_folder() / f"mediapipe-{MEDIAPIPE_VERSION}.zip"
    if not wheel.exists():
        with tempfile.TemporaryDirectory(dir=cache_folder(), prefix=".") as scratch:
            # Only data is read from the wheel, so one build serves every platform and Python.
            build = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64"]
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
            subprocess.run([*download, *build, f"mediapipe=={MEDIAPIPE_VERSION}"], check=True)
            next(Path(scratch).glob("*.whl")).replace(wheel)
    return wheel


def picture(name: str, size: int, low: float = 0, high: float = 1, dtype: type = np.float32) -> Callable[..., Feeds]:
    def make_feeds(rng: np.random.Generator, batch: int) -> Feeds:
        return {name: (low + (high - low) * pictures(rng, batch, size, size)).astype(dtype)}

    return make_feeds


def _cepstra(rng: np.random.Generator, batch: int) -> Feeds:
    """49 frames of 10 mel cepstral coefficients, of which the first is the loudness."""
    values = rng.normal(0, 2, (batch, 49, 10, 1)) + rng.normal(0, 2, (batch, 1, 10, 1))
    values[:, :, 0] = 4 * values[:, :, 0] - 20
    return {"input_1": values.astype(np.float32)}


def _mel_spectra(rng: np.random.Generator, batch: int) -> Feeds:
    """5 frames of 128 mel bands in decibels, quieter towards the top."""
    values = np.linspace(-10, -45, 128) + rng.normal(0, 3, (batch, 5, 128)) + rng.normal(0, 3, (batch, 1, 1))
    return {"input_1": values.reshape(batch, 640).astype(np.float32)}


def _int8(make_feeds: Callable[..., Feeds], scale: float, zero_point: int) -> Callable[..., Feeds]:
    def quantized(rng: np.random.Generator, batch: int) -> Feeds:
        steps = {name: np.rint(values / scale) + zero_point for name, values in make_feeds(rng, batch).items()}
        return {name: values.clip(-128, 127).astype(np.int8) for name, values in steps.items()}

    return quantized


MODELS: dict[str, BenchmarkModel] = {
    model.name: model
    for model in [
        _mlperf_tiny("resnet8", "resnet8_float.tflite", picture("input_1", 32, 0, 255)),
        _mlperf_tiny("vww", "vww_float.tflite", picture("input_1", 96)),
        _mlperf_tiny("resnet8-int8", "resnet8_int8.tflite", picture("input_1_int8", 32, -128, 127, np.int8)),
        _mlperf_tiny("vww-int8", "vww_int8.tflite", picture("input_1_int8", 96, -128, 127, np.int8)),
        _mlperf_tiny("kws-int8", "kws_int8.tflite", _int8(_cepstra, 0.5847, 83)),
        _mlperf_tiny("kws-hybrid", "kws_hybrid.tflite", _cepstra),
        _mlperf_tiny("anomaly-int8", "anomaly_int8.tflite", _int8(_mel_spectra, 0.3910, 89)),
        mediapipe("face-detection", "face_detection/face_detection_short_range", picture("input", 128, -1, 1)),
        mediapipe("face-landmark", "face_landmark/face_landmark", picture("input_1", 192)),
        mediapipe("hand-landmark", "hand_landmark/hand_landmark_full", picture("input_1", 224)),
        mediapipe("selfie-segmentation", "selfie_segmentation/selfie_segmentation", picture("input_1", 256)),
        _minilm(),
        _classifier("mobilenetv2", "dynamo", pretrained=False),
        _classifier("resnet50", "dynamo"),
        _classifier("vit", "dynamo"),
        _classifier("mobilenetv2", "torchscript", pretrained=False),
        _classifier("resnet50", "torchscript"),
        _classifier("vit", "torchscript"),
    ]
}

if __name__ == "__main__":
    fill_cache(MODELS, __doc__)
