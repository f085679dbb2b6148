"""Seeded random networks for pictures, made of the blocks that fusion has rules for. Any batch and size will do."""

import random

import numpy as np
from core.onnx_builder import OnnxBuilder

WIDTHS = (1, 3, 6, 8, 8, 12, 16, 16, 24, 32)


def random_network(seed, blocks=3, free=True):
    """The model, and a function from a batch, a height and a width to its inputs. A fixed one has `FIXED`."""
    network = _Network(seed, free)
    channels, outputs = network.channels["x0"], network.grow(blocks)

    def feeds_at(batch, height, width):
        return {"x0": np.random.default_rng(batch).standard_normal((batch, channels, height, width), np.float32)}

    return network.model(*outputs), feeds_at


FIXED = (2, 5, 7)


class _Network(OnnxBuilder):
    """Each `_block` method keeps the size of the picture. Values stay near 1."""

    def __init__(self, seed, free):
        super().__init__(seed)
        self.chance = random.Random(seed)
        count, (batch, *size) = self.chance.choice(WIDTHS), FIXED
        declared = ["batch", count, "height", "width"] if free else None
        self.channels = {self.feed(self.normal(batch, count, *size), declared): count}

    def grow(self, blocks):
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("_block")]
        x = self.conv("x0")
        for _ in range(blocks):
            x = self.chance.choice(kinds)(x)
        return [x, *(each for each in self.channels if each not in ("x0", x) and self.chance.random() < 0.04)]

    def made(self, channels, operator, *operands, **attrs):
        name = self.node(operator, *operands, **attrs)
        self.channels[name] = channels
        return name

    def like(self, operator, x, *operands, **attrs):
        return self.made(self.channels[x], operator, x, *operands, **attrs)

    def weights(self, *shape):
        return self.normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)

    def activated(self, x):
        kind = self.chance.choice(("Relu", "LeakyRelu", "HardSwish", "SiLU", "Identity"))
        return self.like("Mul", x, self.node("Sigmoid", x)) if kind == "SiLU" else self.like(kind, x)

    def conv(self, x, filters=None, size=None, groups=1, stride=1, activated=True):
        filters, size = filters or self.chance.choice(WIDTHS), size or self.chance.choice((1, 1, 3))
        weights = self.weights(filters, self.channels[x] // groups, size, size)
        attrs = {"group": groups, "pads": [size // 2] * 4, "strides": [stride] * 2}
        y = self.made(filters, "Conv", x, weights, self.normal(filters) / 4, **attrs)
        return self.activated(y) if activated else y

    def depthwise(self, x, activated=True):
        count = self.channels[x]
        return self.conv(x, count, self.chance.choice((3, 5)), count, activated=activated)

    def pool(self, x):
        return self.like(self.chance.choice(("MaxPool", "AveragePool")), x, kernel_shape=[3, 3], pads=[1] * 4)

    def joined(self, *parts):
        return self.made(sum(map(self.channels.get, parts)), "Concat", *parts, axis=1)

    def doubled(self, x):
        kind, filters = self.chance.randrange(5), self.chance.choice(WIDTHS)
        if kind < 2:
            attrs = ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, {"mode": "linear"})
            return self.like("Resize", x, "", np.float32([1, 1, 2, 2]), **attrs[kind])
        attrs = {"strides": [2, 2], "pads": [int(kind > 2)] * 4, "output_padding": [kind % 2] * 2}
        weights = self.weights(filters, self.channels[x], kind, kind).swapaxes(0, 1)
        return self.activated(self.made(filters, "ConvTranspose", x, weights, self.normal(filters), **attrs))

    def _block_branches(self, x):
        kinds = self.chance.choices((self.conv, self.conv, self.pool, lambda x: x), k=self.chance.randint(2, 4))
        return self.joined(*(each(x) for each in kinds))

    def _block_halves(self, x):
        """YOLO's C2f."""
        half = self.chance.choice(WIDTHS)
        parts = self.node("Split", self.conv(x, 2 * half), axis=1, num_outputs=2, outputs=2)
        self.channels |= dict.fromkeys(parts, half)
        for _ in range(self.chance.randint(1, 2)):
            parts.append(self.like("Add", parts[-1], self.conv(parts[-1], half)))
        return self.conv(self.joined(*parts[self.chance.random() < 0.3 :]))

    def _block_dense(self, x):
        parts, growth = [x], self.chance.choice(WIDTHS)
        for _ in range(3):
            count = self.channels[y := self.joined(*parts)]
            y = self.like("BatchNormalization", y, *self.normal(3, count), np.abs(self.normal(count)) + 1)
            parts.append(self.conv(self.like("Relu", y), growth))
        return self.joined(*parts)

    def _block_up_and_down(self, x):
        parts = [self.doubled(self.conv(x)), self.conv(self.doubled(x))]
        return self.conv(self.joined(*self.chance.sample(parts, 2)), stride=2)

    def _block_stacked(self, x):
        """Joined along another axis than the channels, and cut again."""
        axis, other = self.chance.choice((0, 2, 3)), self.conv(x, self.channels[x])
        both = self.conv(self.like("Concat", x, other, axis=axis), self.channels[x])
        return self.like("Add", other, self.node("Slice", both, [1], [2**62], [axis], [2]))

    def _block_shuffle(self, x):
        half = self.chance.choice(WIDTHS)
        y = self.node("Reshape", self.joined(self.conv(x, half), self.conv(x, half)), self.shape_with(x, [2, half]))
        y = self.node("Transpose", y, perm=[0, 2, 1, 3, 4])
        return self.made(2 * half, "Reshape", y, self.shape_with(x, [2 * half]))

    def shape_with(self, x, middle):
        return self.node("Concat", self.node("Shape", x, end=1), middle, self.node("Shape", x, start=2), axis=0)

    def _block_grouped(self, x):
        groups, widths = self.chance.choice((2, 4, 6, 8)), self.chance.choices((2, 4, 8, 12), k=2)
        return self.conv(self.conv(x, groups * widths[0]), groups * self.chance.choice(widths), groups=groups)

    def _block_excited(self, x):
        x = self.depthwise(x) if self.chance.random() < 0.7 else x
        hidden = self.conv(self.like("GlobalAveragePool", x), size=1)
        gate = self.conv(hidden, self.channels[x], 1, activated=False)
        return self.conv(self.like("Mul", x, self.node(self.chance.choice(("Sigmoid", "HardSigmoid")), gate)))

    def _block_separable(self, x):
        return self.conv(self.depthwise(x), size=1)

    def _block_normalised(self, x):
        """ConvNeXt's."""
        count = self.channels[x]
        y = self.node("Transpose", self.depthwise(x, activated=False), perm=[0, 2, 3, 1])
        y = self.node("LayerNormalization", y, *self.normal(2, count), epsilon=0.1)
        y = self.node("MatMul", y, self.weights(count, count))
        return self.like("Add", x, self.node("Transpose", y, perm=[0, 3, 1, 2]))
