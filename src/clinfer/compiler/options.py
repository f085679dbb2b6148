"""The choices that shape an executable."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from clinfer.compiler.backends import Backends


class Feedback(NamedTuple):
    """A variable that is kept between runs: the names of its two ends, and the axis on which it seems to grow."""

    input: str
    output: str
    axis: int | None
    may_be_left_empty: bool


@dataclass(frozen=True)
class Options:
    """Those of a `Session` that the compiler and the runtime need."""

    backends: Backends
    half: bool = False
    keep_fp32: frozenset[str] = frozenset()
    share_scratch: bool = True
    reuse_tensors: bool = True
    chain_kernels: bool = True
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The lowest and highest value of the free dimensions that have bounds."""
    is_decoder: bool = False
    """Whether the model runs with one row and with many, so that its weights must suit both."""
    bfloat16: bool = False
    """Whether a CPU's products by weights round their factors to that."""

    @property
    def precision(self) -> str:
        return "fp16" if self.half else "bf16" if self.bfloat16 else "fp32"
