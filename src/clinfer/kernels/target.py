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
    clang: bool = False
    """Whether Clang's attributes and built-in functions for CPUs may be used."""
    narrow_library: bool = False
    """Whether the built-in functions were compiled for wider registers than kernels are, and garble wide values."""
    half_arithmetic: bool = False
    image_types: frozenset[str] = frozenset()
    """The types that 2D images of four channels can hold."""
    image_side: int = 0

    @property
    def attributes(self) -> str:
        """For every function. Without this, LLVM splits AVX-512 vectors in two, and tiles overflow the registers."""
        return "__attribute__((min_vector_width(512))) " if self.clang and self.lanes == 16 else ""

    @property
    def cpu(self) -> bool:
        return self.family == "cpu"
