"""Tensors, a small operator vocabulary, and its meaning in NumPy. Internal."""

from clinfer.graph.builder import Builder
from clinfer.graph.constant import Constant
from clinfer.graph.reference import evaluate
from clinfer.graph.tensor import Array, DType, Graph, Layer, Quantization, Shape, Tensor

__all__ = ["Array", "Builder", "Constant", "DType", "Graph", "Layer", "Quantization", "Shape", "Tensor", "evaluate"]
