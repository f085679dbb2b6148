"""Other models of the benchmark set's families. They are for measuring only: no kernel is shaped by their profiles."""

from __future__ import annotations

import numpy as np
from model_cache import BenchmarkModel, Feeds, fill_cache
from model_inputs import bert_tokens, normalised_pictures
from models import mediapipe, picture
from torch_export import exported, network

__all__ = ["RELATIVES"]


def _classifier(name: str, timm_name: str) -> BenchmarkModel:
    module, batch = network("torch_networks", "timm_classifier", name=timm_name), {0: "batch"}
    return exported(
        name, module, normalised_pictures, exporter="dynamo", inputs={"image": batch}, outputs={"logits": batch}
    )


def _bert(name: str, **config: int) -> BenchmarkModel:
    text = {0: "batch", 1: "length"}
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), text)
    module = network("torch_networks", "bert", **config)
    return exported(name, module, bert_tokens, exporter="torchscript", inputs=inputs, outputs={"hidden": text})


def _second_picture(rng: np.random.Generator, batch: int) -> Feeds:
    """On the first the model's score is 3e-11, which rounding alone moves by more than the check allows."""
    draw = picture("input_1", 256)
    draw(rng, batch)
    return draw(rng, batch)


RELATIVES: dict[str, BenchmarkModel] = {
    model.name: model
    for model in [
        _classifier("mobilenetv3", "mobilenetv3_large_100"),
        _classifier("resnet18", "resnet18"),
        _classifier("deit-small", "deit_small_patch16_224"),
        _bert("bert-medium", hidden_size=512, num_hidden_layers=8, num_attention_heads=8, intermediate_size=2048),
        mediapipe("palm-detection", "palm_detection/palm_detection_full", picture("input_1", 192)),
        mediapipe("pose-landmark", "pose_landmark/pose_landmark_full", _second_picture),
        mediapipe("iris-landmark", "iris_landmark/iris_landmark", picture("input_1", 64)),
        mediapipe("hand-landmark-lite", "hand_landmark/hand_landmark_lite", picture("input_1", 224)),
    ]
}

if __name__ == "__main__":
    fill_cache(RELATIVES, __doc__)
