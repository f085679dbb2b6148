"""Several kernels as one, since a launch costs more than a small layer does."""

from clinfer.kernels.chains.resident import STALLED, Link, Resident
from clinfer.kernels.chains.stealing import Stealing, Step

__all__ = ["STALLED", "Chain", "Link", "Resident", "Stealing", "Step"]

Chain = Resident | Stealing
