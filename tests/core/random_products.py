"""Random convolutions and matrix products, of floats or of some kind of bytes."""

import numpy as np


def operand(b, kind, *shape):
    if kind == "float":
        return b.floats(*shape)
    if kind == "rectified":
        return b.sub(b.cast(b.integers(-128, 128, *shape, dtype="int8"), np.int32), -128)
    limits = np.iinfo(kind)
    steps = b.cast(b.integers(limits.min, limits.max + 1, *shape, dtype=kind), np.int32)
    return b.sub(steps, int(b.random.integers(-128, 128)))


def weights(b, kind, *shape):
    if kind == "float":
        return b.weights(*shape)
    return b.constant(b.random.integers(*((-128, 128) if kind == "rectified" else (-255, 256)), shape), np.int32)


def convolution(b, chance, kind):
    window, strides, dilations = (
        tuple(chance.choice(each, 2).tolist()) for each in ([1, 2, 3, 3, 5], [1, 2], [1, 1, 2])
    )
    batch, height, width = chance.integers(1, 3), chance.integers(9, 14), chance.integers(9, 40)
    channels, filters = chance.choice([1, 3, 4, 7, 16, 19]), chance.choice([1, 8, 13, 24, 48, 70])
    batch, height, width, channels, filters = map(int, (batch, height, width, channels, filters))
    if chance.random() < 0.3:
        x = b.transpose(operand(b, kind, batch, channels, height, width), (0, 2, 3, 1))
    else:
        x = operand(b, kind, batch, height, width, channels)
    pads = [tuple(pair) for pair in chance.integers(0, 3, (2, 2)).tolist()]
    return b.conv(x, weights(b, kind, *window, channels, filters), strides, dilations, pads)


def grouped(b, chance, kind):
    groups, channels, filters = (int(chance.choice(each)) for each in ([2, 6, 8], [2, 4, 12, 16], [2, 4, 8, 24]))
    height, width, stride = (int(each) for each in chance.integers([3, 9, 1], [8, 30, 3]))
    if chance.random() < 0.3:
        x = b.transpose(operand(b, kind, 2, groups * channels, height, width), (0, 2, 3, 1))
    else:
        x = operand(b, kind, 2, height, width, groups * channels)
    return b.conv(x, weights(b, kind, 3, 3, channels, groups * filters), (stride,) * 2, (1, 1), [(1, 1)] * 2, groups)


def two_products(b, chance, kind):
    """The second reads the first one's result where it lies."""
    rows, depth, middle, columns = (int(each) for each in chance.integers(1, 70, 4))
    x = b.matmul(operand(b, kind, 2, rows, depth), weights(b, kind, 1, depth, middle))
    if kind == "rectified":
        x = b.cast(b.cast(x, np.uint8), np.int32)
    elif kind != "float":
        x = b.add(b.cast(b.cast(x, kind), np.int32), 3)
    return b.matmul(x, weights(b, kind, 1, middle, columns))
