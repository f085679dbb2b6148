"""Eight more architectures for the GPU benchmark, at full size with seeded weights. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from model_cache import BenchmarkModel, Feeds, fill_cache
from model_inputs import bert_tokens, normalised_pictures
from torch_export import exported, network

if TYPE_CHECKING:
    import torch

__all__ = ["OTHERS"]

BATCH, TEXT = {0: "batch"}, {0: "batch", 1: "length"}
_export = partial(exported, exporter="torchscript", opset=20)


def _picture_model(name: str, module: Callable[[], torch.nn.Module], size: int = 224) -> BenchmarkModel:
    feeds = partial(normalised_pictures, height=size, width=size)
    return _export(name, module, feeds, inputs={"image": BATCH}, outputs={"result": BATCH})


def _classifier(name: str, model: str) -> BenchmarkModel:
    return _picture_model(name, network("vision_networks", "torchvision_classifier", model=model))


def _spectrogram(rng: np.random.Generator, batch: int) -> Feeds:
    return {"spectrogram": rng.normal(0, 0.7, (batch, 80, 3000)).astype(np.float32)}


OTHERS: dict[str, BenchmarkModel] = {
    model.name: model
    for model in [
        _classifier("resnext50", "resnext50_32x4d"),
        _classifier("efficientnet-b1", "efficientnet_b1"),
        _classifier("densenet121", "densenet121"),
        _picture_model("convnext-tiny", network("gpu_networks", "convnext_tiny")),
        _picture_model("unet-512", network("gpu_networks", "UNet"), 512),
        _picture_model("yolo-640", network("yolo", "Detector"), 640),
        _export(
            "bert-512",
            network("torch_networks", "bert"),
            partial(bert_tokens, length=512),
            inputs=dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), TEXT),
            outputs={"hidden": TEXT},
        ),
        _export(
            "whisper-base",
            network("gpu_networks", "whisper_base_encoder"),
            _spectrogram,
            inputs={"spectrogram": BATCH},
            outputs={"hidden": BATCH},
        ),
    ]
}

if __name__ == "__main__":
    fill_cache(OTHERS, __doc__)
