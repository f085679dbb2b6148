"""The PyTorch networks of the benchmark set, and the means to give a network usable seeded weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from model_inputs import normalised_pictures
from torch import Tensor, nn

__all__ = [
    "Selected",
    "SentenceEncoder",
    "bert",
    "calibrated",
    "minilm",
    "mobilenetv2",
    "resnet50",
    "roughened",
    "timm_classifier",
    "vit",
]


class Selected(nn.Module):
    """One field of the result of a network that has one input."""

    def __init__(self, network: nn.Module, field: str) -> None:
        super().__init__()
        self.network, self.field = network, field

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.network(x)[self.field]
        return result


class SentenceEncoder(nn.Module):
    """A BERT's last hidden state."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        # Given a plain mask, transformers inspects its values on the host, which a CUDA graph cannot capture.
        dtype = self.bert.dtype
        bias = (1.0 - attention_mask[:, None, None, :].to(dtype)) * torch.finfo(dtype).min
        hidden: Tensor = self.bert(input_ids, attention_mask=bias, token_type_ids=token_type_ids).last_hidden_state
        return hidden


def roughened(network: nn.Module) -> nn.Module:
    """Draws the parameters that start as all zeros or all ones: exporters drop or merge those, and they hide faults."""
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.min() == parameter.max():
                parameter.normal_(0.0 if "bias" in name else 1.0, 0.1)
    return network


def calibrated(network: nn.Module, size: int = 224) -> nn.Module:
    """Seeds a picture network's batch norms and measures their statistics, so that activations keep their scale."""
    for norm in roughened(network).modules():
        if isinstance(norm, nn.BatchNorm2d):
            # With half of every ReLU cut off, an untrained network is chaotic and magnifies rounding errors.
            nn.init.uniform_(norm.bias, 0.5, 1.5)
            norm.momentum = None
            norm.reset_running_stats()
    network.eval()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.train()
    with torch.no_grad():
        network(torch.from_numpy(normalised_pictures(np.random.default_rng(1000), 8, size, size)["image"]))
    return network.eval()


def bert(**config: Any) -> nn.Module:
    from transformers import BertConfig, BertModel

    return SentenceEncoder(roughened(BertModel(BertConfig(**config), add_pooling_layer=False)))


def minilm(seeded: bool) -> nn.Module:
    from transformers import BertModel

    if seeded:
        return bert(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return SentenceEncoder(BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False))


def timm_classifier(name: str) -> nn.Module:
    import timm

    return calibrated(timm.create_model(name))


def resnet50(seeded: bool) -> nn.Module:
    import timm

    network: nn.Module = timm.create_model("resnet50.a1_in1k", pretrained=not seeded)
    return calibrated(network) if seeded else network


def vit(seeded: bool) -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    if seeded:
        config = ViTConfig(num_labels=1000)  # type: ignore[call-arg]
        return Selected(roughened(ViTForImageClassification(config)), "logits")
    return Selected(ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), "logits")


def mobilenetv2() -> nn.Module:
    import torchvision

    return calibrated(torchvision.models.mobilenet_v2())
