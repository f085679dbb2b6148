"""Seeded networks of full size, of kinds that the benchmark set lacks."""

# The configurations of transformers take keywords that their signatures do not list.
# mypy: disable-error-code="call-arg"

from __future__ import annotations

import itertools

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch_networks import Selected, calibrated, roughened

__all__ = ["UNet", "convnext_tiny", "whisper_base_encoder"]


def _twice(given: int, made: int) -> nn.Module:
    layers = ([nn.Conv2d(each, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()] for each in (given, made))
    return nn.Sequential(*itertools.chain(*layers))


class UNet(nn.Module):
    """Pairs of 3 × 3 convolutions at five scales, with transposed convolutions and concatenations on the way up."""

    def __init__(self) -> None:
        super().__init__()
        steps = list(itertools.pairwise((32, 64, 128, 256, 512)))
        self.first, self.last = _twice(3, 32), nn.Conv2d(32, 2, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), _twice(narrow, wide)) for narrow, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in steps[::-1])
        self.merge = nn.ModuleList(_twice(wide, narrow) for narrow, wide in steps[::-1])
        calibrated(self, 64)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.first(image), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        logits: Tensor = self.last(x)
        return logits


def convnext_tiny() -> nn.Module:
    network = roughened(torchvision.models.convnext_tiny())
    for name, parameter in network.named_parameters():
        if name.endswith("layer_scale"):  # So that the blocks refine their input, as trained ones do.
            parameter.data *= 0.3
    return network


def whisper_base_encoder() -> nn.Module:
    config = transformers.WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048)
    return roughened(Selected(transformers.models.whisper.modeling_whisper.WhisperEncoder(config), "last_hidden_state"))
