"""The choices that shape a plan."""

from dataclasses import dataclass

from clinfer.backends.names import Backends


@dataclass(frozen=True)
class Options:
    backends: Backends
    half: bool = False
    keep_fp32: frozenset[str] = frozenset()
    share_scratch: bool = True
    reuse_tensors: bool = True
    chain_kernels: bool = True
    check_each_launch: bool = True
