"""Small seeded networks for pictures: detectors, segmenters and classifiers."""

# The configurations of transformers take keywords that their signatures do not list.
# mypy: disable-error-code="call-arg"

from __future__ import annotations

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch_networks import Selected, calibrated, roughened

__all__ = [
    "Detr",
    "SsdLite",
    "UNet",
    "convnext",
    "densenet",
    "segformer",
    "segmenter",
    "small_cnn",
    "swin",
    "torchvision_classifier",
]


class SsdLite(nn.Module):
    """Boxes, scores and labels for one picture, after non-maximum suppression."""

    def __init__(self) -> None:
        super().__init__()
        self.detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
            weights_backbone=None,
            num_classes=4,
            topk_candidates=100,
            detections_per_img=20,
            image_mean=[0.0] * 3,
            image_std=[1.0] * 3,
        )
        calibrated(self.detector, 320)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.detector([image[0]])
        return found["boxes"], found["scores"], found["labels"]


class Detr(nn.Module):
    """Class logits and a box for each of 20 queries."""

    def __init__(self) -> None:
        super().__init__()
        backbone = transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[32, 64, 128, 256], depths=[1, 1, 1, 1], out_features=["stage4"]
        )
        config = transformers.DetrConfig(
            backbone_config=backbone,
            d_model=64,
            encoder_layers=2,
            decoder_layers=2,
            encoder_ffn_dim=128,
            decoder_ffn_dim=128,
            num_queries=20,
            num_labels=10,
            init_std=0.2,
        )
        self.detector = roughened(transformers.DetrForObjectDetection(config))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        found = self.detector(image)
        return found.logits, found.pred_boxes


class UNet(nn.Module):
    """Group norms on the way down, instance norms on the way up. Height and width are multiples of 8."""

    def __init__(self) -> None:
        super().__init__()
        steps = [(16, 32), (32, 64), (64, 128)]
        self.stem = nn.Conv2d(3, 16, 7, padding=3, padding_mode="reflect")
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(narrow, wide, 3, padding=1), nn.GroupNorm(8, wide), nn.SiLU())
            for narrow, wide in steps
        )
        self.up = nn.ModuleList(
            [
                nn.ConvTranspose2d(128, 64, 2, stride=2),
                nn.ConvTranspose2d(64, 32, 3, stride=2, padding=1, output_padding=1),
                nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1),
            ]
        )
        self.merge = nn.ModuleList(
            nn.Sequential(nn.Conv2d(wide, narrow, 3, padding=1), nn.InstanceNorm2d(narrow, affine=True), nn.LeakyReLU())
            for narrow, wide in reversed(steps)
        )
        self.head = nn.Conv2d(16, 2, 1)
        roughened(self)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.stem(image), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        logits: Tensor = self.head(x)
        return logits


def segmenter(model: str) -> nn.Module:
    return calibrated(Selected(torchvision.models.get_model(model, weights_backbone=None, num_classes=5), "out"), 128)


def segformer() -> nn.Module:
    config = transformers.SegformerConfig(depths=[1, 1, 1, 1], decoder_hidden_size=64, num_labels=5)
    return calibrated(Selected(transformers.SegformerForSemanticSegmentation(config), "logits"), 128)


def torchvision_classifier(model: str) -> nn.Module:
    return calibrated(torchvision.models.get_model(model))


def convnext() -> nn.Module:
    config = transformers.ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[1, 1, 2, 1], num_labels=100)
    return roughened(Selected(transformers.ConvNextForImageClassification(config), "logits"))


def swin() -> nn.Module:
    return roughened(
        torchvision.models.SwinTransformer(
            patch_size=[4, 4], embed_dim=48, depths=[2, 2, 2], num_heads=[2, 4, 8], window_size=[7, 7], num_classes=100
        )
    )


def densenet() -> nn.Module:
    return calibrated(torchvision.models.DenseNet(growth_rate=16, block_config=(3, 4, 6, 3), num_classes=100))


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.branch(x))


def small_cnn() -> nn.Module:
    def convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())

    layers = [
        convolution(3, 16, 3, stride=2),
        nn.MaxPool2d(2),
        _Residual(convolution(16, 16, 3), nn.Conv2d(16, 16, 3, padding=1)),
        convolution(16, 48, 1),
        convolution(48, 48, 3, stride=2, groups=48),
        convolution(48, 64, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    ]
    return calibrated(nn.Sequential(*layers), 64)
