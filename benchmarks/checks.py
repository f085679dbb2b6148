"""How far outputs may be from their oracle's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["RELATIVE_LIMITS", "Deviation", "Outputs", "Runner", "checked", "deviation", "require_close"]

Outputs = Sequence[NDArray[Any]]
Runner = Callable[[], Outputs]
"""One run of a model on inputs that it already has. The outputs are in the model's order."""

RELATIVE_LIMITS = {"fp32": 1e-3, "fp16": 3e-2}
_LIMITS = RELATIVE_LIMITS | {"qdq": 5e-2, "bf16": 3e-2}
"""In a deep QDQ model, one step at a tie moves all later layers: ONNX Runtime's own levels differ by 1.4e-2."""


@dataclass(frozen=True)
class Deviation:
    """Relative L2 error, or for an 8-bit output the largest difference in steps."""

    value: float
    limit: float
    in_steps: bool

    @property
    def passes(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        return f"{self.value:.0f} steps" if self.in_steps else f"{self.value:.1e}"


def deviation(outputs: Outputs, expected: Outputs, precision: str = "fp32", steps: int = 1) -> Deviation:
    """That of the worst output."""
    found = []
    for output, wanted in zip(outputs, expected, strict=True):
        if (output.shape, output.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(f"an output is {output.dtype}{list(output.shape)}, not {wanted.dtype}{list(wanted.shape)}")
        reference = wanted.astype(np.float64)
        difference = output - reference
        if wanted.dtype in (np.int8, np.uint8):
            found.append(Deviation(float(np.abs(difference).max(initial=0)), steps, in_steps=True))
        else:
            # Not np.linalg.norm, which would leave BLAS's threads spinning.
            error = np.sqrt(np.square(difference).sum() / max(np.square(reference).sum(), 1e-60))
            found.append(Deviation(np.inf if np.isnan(error) else error, _LIMITS[precision], in_steps=False))
    return max(found, key=lambda each: each.value / each.limit)


def require_close(outputs: Outputs, expected: Outputs, precision: str = "fp32", steps: int = 1) -> None:
    found = deviation(outputs, expected, precision, steps)
    if not found.passes:
        raise ValueError(f"wrong outputs: off by {found}, and the limit is {found.limit:g}")


def checked(run: Runner, expected: Outputs, precision: str = "fp32", steps: int = 1) -> Runner:
    require_close(run(), expected, precision, steps)
    return run
