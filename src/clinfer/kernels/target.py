"""What the generator knows of a device."""

from dataclasses import dataclass

FAMILIES = ("cpu", "desktop", "mobile", "nvidia")


@dataclass(frozen=True)
class Target:
    family: str
    compute_units: int
    max_group_size: int
    local_memory: int
    lanes: int
    """Floats in the vectors that suit the family."""
    doubles: bool = False

    @property
    def cpu(self) -> bool:
        return self.family == "cpu"
