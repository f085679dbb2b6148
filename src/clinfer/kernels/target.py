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
    half_arithmetic: bool = False
    image_types: frozenset[str] = frozenset()
    """The types that 2D images of four channels can hold."""
    image_side: int = 0

    @property
    def cpu(self) -> bool:
        return self.family == "cpu"
