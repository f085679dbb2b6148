"""The back ends, by our names and by Arm NN's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from clinfer.errors import OptionError

_MEANINGS = {
    "fused": "fused",
    "layered": "layered",
    "reference": "reference",
    "GpuFsa": "fused",
    "GpuAcc": "layered",
    "CpuAcc": "fused",
    "CpuRef": "reference",
}


@dataclass(frozen=True)
class Backends:
    """The back ends that a session was given.

    `device` is "fused", "layered", or None if the host comes first and so takes everything.
    """

    device: str | None
    fallback: bool
    needs_cpu: bool
    """Only CpuAcc was named, so the device must be a CPU."""


def parse_backends(names: Sequence[str] | str) -> Backends:
    spelt = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    choices = ", ".join(_MEANINGS)
    if not spelt:
        raise OptionError(f"backends is empty: name at least one of {choices}")
    if unknown := [name for name in spelt if not isinstance(name, str) or name not in _MEANINGS]:
        raise OptionError(f"there is no back end {', '.join(map(repr, unknown))}: the names are {choices}")
    # Arm NN programs list CpuAcc after a GPU back end. There it only permits a CPU device.
    deciding = [name for name in spelt if name != "CpuAcc"]
    first = {_MEANINGS[name]: name for name in reversed(deciding)}
    if "fused" in first and "layered" in first:
        raise OptionError(f"the back ends {first['fused']!r} and {first['layered']!r} cannot be used together")
    leader = _MEANINGS[spelt[0]]
    return Backends(None if leader == "reference" else leader, "reference" in first, spelt[0] == "CpuAcc")
