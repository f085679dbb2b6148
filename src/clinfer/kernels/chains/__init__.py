"""Several kernels as one, since a launch costs more than a small layer does."""

from clinfer.kernels.chains.functions import Link
from clinfer.kernels.chains.persistent import PersistentKernel
from clinfer.kernels.chains.work_stealing import WorkStealingChain

__all__ = ["Link", "PersistentKernel", "WorkStealingChain"]
