"""The cases are the product's own, since `clinfer selftest` runs them too."""

from clinfer.diagnosis.cases import ATTENTIONS, REDUCTIONS, attention, conv, matmul

__all__ = ["ATTENTIONS", "REDUCTIONS", "attention", "conv", "matmul"]
