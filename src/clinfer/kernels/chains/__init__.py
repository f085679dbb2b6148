"""Several short kernels as one, since a launch costs the host more than a small layer costs the device."""

from clinfer.kernels.chains.base import Chain, Link
from clinfer.kernels.chains.resident import STALLED, Resident
from clinfer.kernels.chains.stealing import Stealing

__all__ = ["STALLED", "Chain", "Link", "Resident", "Stealing"]
