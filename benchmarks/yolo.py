"""A seeded detector with the layers and sizes of YOLOv8n. Its grid of anchors is made from the picture's shape."""

import torch
from torch import Tensor, nn

CLASSES, BINS = 80, 16
STRIDES = (8, 16, 32)


def _conv(given: int, made: int, window: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(given, made, window, stride, window // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(made, momentum=None), nn.SiLU())


class _Stage(nn.Module):
    """Half the channels go through a row of bottlenecks, and all the results are joined."""

    def __init__(self, given: int, made: int, count: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = made // 2, residual
        self.first, self.last = _conv(given, made), _conv((2 + count) * half, made)
        self.steps = nn.ModuleList(nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]) if self.residual else step(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _Pyramid(nn.Module):
    """Maxima over ever wider windows."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.last = _conv(channels, channels // 2), _conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


def _head(given: int, hidden: int, made: int) -> nn.Sequential:
    return nn.Sequential(_conv(given, hidden, 3), _conv(hidden, hidden, 3), nn.Conv2d(hidden, made, 1))


def _anchors(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The centre of each cell as [2, cells], and its stride as [1, cells]."""
    centres, strides = [], []
    for x, stride in zip(maps, STRIDES, strict=True):
        height, width = x.shape[2:]
        steps = [torch.arange(n, dtype=x.dtype, device=x.device) + 0.5 for n in (height, width)]
        down, across = torch.meshgrid(steps, indexing="ij")
        centres.append(torch.stack((across, down), -1).view(-1, 2))
        strides.append(torch.full((height * width, 1), stride, dtype=x.dtype, device=x.device))
    return torch.cat(centres).transpose(0, 1), torch.cat(strides).transpose(0, 1)


class Detector(nn.Module):
    """A box and the classes' scores for each cell of three scales: [batch, 4 + CLASSES, cells]."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            _conv(3, 16, 3, 2),
            _conv(16, 32, 3, 2),
            _Stage(32, 32, 1, True),
            _conv(32, 64, 3, 2),
            _Stage(64, 64, 2, True),
        )
        self.middle = nn.Sequential(_conv(64, 128, 3, 2), _Stage(128, 128, 2, True))
        self.coarse = nn.Sequential(_conv(128, 256, 3, 2), _Stage(256, 256, 1, True), _Pyramid(256))
        self.upward = nn.ModuleList([_Stage(384, 128), _Stage(192, 64)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.downward = nn.ModuleList([_Stage(192, 128), _Stage(384, 256)])
        self.boxes = nn.ModuleList(_head(each, 64, 4 * BINS) for each in (64, 128, 256))
        self.scores = nn.ModuleList(_head(each, CLASSES, CLASSES) for each in (64, 128, 256))
        self.mean = nn.Conv2d(BINS, 1, 1, bias=False)
        self.mean.weight.data = torch.arange(float(BINS)).view(1, BINS, 1, 1)
        with torch.no_grad():  # Gives the norms their statistics.
            self(torch.rand(2, 3, 160, 160) * 2 - 1)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.coarse(middle := self.middle(fine := self.fine(x)))
        middle = self.upward[0](torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        maps = [self.upward[1](torch.cat([nn.functional.interpolate(middle, scale_factor=2.0), fine], 1))]
        for shrink, stage, beside in zip(self.shrink, self.downward, (middle, coarse), strict=True):
            maps.append(stage(torch.cat([shrink(maps[-1]), beside], 1)))
        heads = zip(maps, self.boxes, self.scores, strict=True)
        maps = [torch.cat([boxes(each), scores(each)], 1) for each, boxes, scores in heads]
        cells = torch.cat([each.view(x.shape[0], 4 * BINS + CLASSES, -1) for each in maps], 2)
        bins, logits = torch.split(cells, [4 * BINS, CLASSES], 1)
        batch, _, count = bins.shape
        distances = self.mean(bins.view(batch, 4, BINS, count).transpose(2, 1).softmax(1)).view(batch, 4, count)
        (before, after), (centres, strides) = distances.chunk(2, 1), _anchors(maps)
        low, high = centres - before, centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * strides, logits.sigmoid()], 1)
