"""Concatenations whose parts end inside a vector, read by each kind of kernel."""

import numpy as np
from core.harness import matrix


def joined(b, extents):
    parts = [b.floats(1, 5, 6, extent) for extent in extents]
    parts[0] = b.mul(parts[0], b.weights(extents[0]))
    parts[-1] = b.broadcast(b.floats(1, 5, 6, 1), parts[-1].shape)
    return b.concat(parts, 3)


@matrix({f"seed {seed}": seed for seed in range(3)}, quick=1, slow=1)
def test_uneven_parts(fixture, case):
    chance = np.random.default_rng(case)

    def build(b):
        extents = [chance.integers(16, 60, count).tolist() for count in (2, 3, 4, 2, 3)]
        extents += [[24, 24], [58, 58], [16, 17, 15]]
        plain, *read = (joined(b, each) for each in extents)
        pads = [(1, 1)] * 2
        readers = [
            lambda x: b.matmul(x, b.weights(x.shape[-1], 20)),
            lambda x: b.conv(x, b.weights(3, 3, 1, x.shape[-1]), (1, 1), (1, 1), pads, x.shape[-1]),
            lambda x: b.reduce(x, "sum", [3]),
            lambda x: b.slice_axis(x, 3, 16, x.shape[-1] - 3),
            lambda x: b.conv(x, b.weights(3, 3, x.shape[-1], 9), (1, 1), (1, 1), pads),
            lambda x: b.reduce(x, "max", [1, 2]),
            lambda x: b.add(x, 1),
        ]
        return [plain, *(reader(x) for reader, x in zip(readers, read, strict=True))]

    fixture.check(build)
