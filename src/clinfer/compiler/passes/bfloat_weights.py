"""Finds the products that a CPU may make in bfloat16. Their weights are stored in it, which tells their kernels."""

from collections.abc import Collection

import numpy as np

from clinfer.graph import DType, Graph, Tensor
from clinfer.graph.dims import is_symbolic
from clinfer.graph.packed import BFLOAT16, packed

FEWEST_CHANNELS = 8
"""Fewer are most often a picture's, and rounding that costs accuracy for no gain."""


def bfloat_weights(graph: Graph, keep_fp32: Collection[str]) -> dict[Tensor, DType]:
    outputs, found = set(graph.outputs.values()), {}
    for weights, readers in graph.consumers().items():
        if weights.constant is None or packed(weights) or weights.dtype != np.float32 or weights in outputs:
            continue
        if len(readers) != 1 or readers[0].op not in ("conv", "matmul") or readers[0].inputs[0] is weights:
            continue
        is_kept = any(layer.name in keep_fp32 for layer in readers[0].layers)
        if not (is_kept or is_symbolic(weights.shape) or weights.shape[-2] % 2 or weights.shape[-2] < FEWEST_CHANNELS):
            found[weights] = np.dtype(BFLOAT16)
    return found
