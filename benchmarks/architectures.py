"""Exports small seeded ONNX models from outside the benchmark set into the user's cache. Nothing is downloaded."""

from __future__ import annotations

from functools import partial

import numpy as np
from model_cache import BenchmarkModel, Feeds, fill_cache
from model_inputs import bert_tokens, normalised_pictures
from quantized import quantized
from torch_export import Exporter, FreeAxes, exported, network

__all__ = ["ARCHITECTURES"]

VOCABULARY = 4000
WHISPER_FRAMES = 600
BATCH = {0: "batch"}
PICTURE = {0: "batch", 2: "height", 3: "width"}
TEXT = {0: "batch", 1: "length"}
CACHE_ENTRIES = [f"{kind}_{layer}" for layer in range(2) for kind in ("key", "value")]

_vision = partial(network, "vision_networks")
_sequence = partial(network, "sequence_networks")
_bert_tokens = partial(bert_tokens, length=32, vocabulary=VOCABULARY)


def _t5_tokens(rng: np.random.Generator, batch: int, length: int = 32) -> Feeds:
    tokens = _bert_tokens(rng, batch, length=length)
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def _spectrogram(rng: np.random.Generator, batch: int, length: int = 100) -> Feeds:
    bands, loudness = rng.normal(0, 0.5, (batch, 80, length)), rng.normal(0, 0.5, (batch, 1, length))
    return {"spectrogram": (bands + loudness).astype(np.float32)}


def _waveform(rng: np.random.Generator, batch: int, length: int = 16000) -> Feeds:
    tones = np.sin(rng.uniform(0.02, 1, (batch, 4, 1)) * np.arange(length)).mean(axis=1)
    return {"waveform": (2 * tones + rng.normal(0, 0.5, (batch, length))).astype(np.float32)}


def _decoder_step(rng: np.random.Generator, batch: int, length: int = 4, past: int = 12, *, heads: int) -> Feeds:
    """`length` new tokens after `past` cached ones. Every second row is padded on the left."""
    mask = np.ones((batch, past + length), np.int64)
    mask[1::2, : past // 3] = 0
    return {
        "input_ids": rng.integers(0, VOCABULARY, (batch, length)),
        "attention_mask": mask,
        "position_ids": mask.cumsum(axis=1)[:, past:] - 1,
        **{f"past_{entry}": rng.standard_normal((batch, heads, past, 32), np.float32) for entry in CACHE_ENTRIES},
    }


def _picture_model(
    name: str,
    exporter: Exporter,
    builder: str,
    size: int,
    free: dict[int, str],
    outputs: FreeAxes | None = None,
    **options: str,
) -> BenchmarkModel:
    module, feeds = _vision(builder, **options), partial(normalised_pictures, height=size, width=size)
    outputs = outputs or {"logits": BATCH}
    return exported(name, module, feeds, exporter=exporter, inputs={"image": free}, outputs=outputs)


def _recurrent(cell: str) -> BenchmarkModel:
    return exported(
        f"bi{cell}",
        _sequence("Recurrent", cell=cell),
        _spectrogram,
        exporter="torchscript",
        inputs={"spectrogram": {0: "batch", 2: "length"}},
        outputs={"log_probabilities": {0: "batch", 1: "frames"}, "state": {1: "batch"}},
    )


def _decoder(name: str, heads: int) -> BenchmarkModel:
    return exported(
        name,
        _sequence(name, vocabulary=VOCABULARY),
        partial(_decoder_step, heads=heads),
        exporter="dynamo",
        inputs={
            "input_ids": TEXT,
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": TEXT,
            **{f"past_{entry}": {0: "batch", 2: "past"} for entry in CACHE_ENTRIES},
        },
        outputs={"logits": TEXT, **{f"present_{entry}": {0: "batch", 2: "total"} for entry in CACHE_ENTRIES}},
    )


_small_cnn = _picture_model("small-cnn", "torchscript", "small_cnn", 64, PICTURE)
_small_bert = exported(
    "small-bert",
    _sequence("small_bert", vocabulary=VOCABULARY),
    _bert_tokens,
    exporter="torchscript",
    inputs={"input_ids": TEXT, "attention_mask": TEXT, "token_type_ids": TEXT},
    outputs={"last_hidden_state": TEXT},
)
_detections = {name: {0: "detections"} for name in ("boxes", "scores", "labels")}

ARCHITECTURES: dict[str, BenchmarkModel] = {
    model.name: model
    for model in [
        _picture_model("ssdlite", "torchscript", "SsdLite", 320, {}, _detections),
        _picture_model("detr", "dynamo", "Detr", 160, PICTURE, {"logits": BATCH, "boxes": BATCH}),
        _picture_model("lraspp", "dynamo", "segmenter", 128, PICTURE, model="lraspp_mobilenet_v3_large"),
        _picture_model(
            "deeplabv3",
            "torchscript",
            "segmenter",
            128,
            PICTURE,
            {"logits": PICTURE},
            model="deeplabv3_mobilenet_v3_large",
        ),
        _picture_model("unet", "torchscript", "UNet", 64, PICTURE, {"logits": PICTURE}),
        _picture_model("segformer", "dynamo", "segformer", 128, PICTURE),
        _picture_model("efficientnet-b0", "dynamo", "torchvision_classifier", 224, PICTURE, model="efficientnet_b0"),
        _picture_model("convnext", "dynamo", "convnext", 224, PICTURE),
        _picture_model("swin", "dynamo", "swin", 224, BATCH),
        _picture_model(
            "shufflenetv2", "torchscript", "torchvision_classifier", 224, PICTURE, model="shufflenet_v2_x1_0"
        ),
        _picture_model("densenet", "torchscript", "densenet", 224, PICTURE),
        exported(
            "whisper-encoder",
            _sequence("whisper_encoder", frames=WHISPER_FRAMES),
            partial(_spectrogram, length=WHISPER_FRAMES),
            exporter="dynamo",
            inputs={"spectrogram": BATCH},
            outputs={"last_hidden_state": BATCH},
        ),
        exported(
            "wav2vec2",
            _sequence("wav2vec2"),
            _waveform,
            exporter="torchscript",
            inputs={"waveform": TEXT},
            outputs={"logits": {0: "batch", 1: "frames"}},
        ),
        _recurrent("lstm"),
        _recurrent("gru"),
        _decoder("gpt2", heads=4),
        _decoder("llama", heads=2),
        exported(
            "t5-encoder",
            _sequence("T5Encoder", vocabulary=VOCABULARY),
            _t5_tokens,
            exporter="dynamo",
            inputs={"input_ids": TEXT, "attention_mask": TEXT},
            outputs={"last_hidden_state": TEXT},
        ),
        _small_cnn,
        quantized(_small_cnn, "qdq"),
        quantized(_small_cnn, "qlinear"),
        _small_bert,
        quantized(_small_bert, "dynamic"),
    ]
}

if __name__ == "__main__":
    fill_cache(ARCHITECTURES, __doc__)
