"""What the generator knows of a device."""

from dataclasses import dataclass, field
from typing import Any

from clinfer.targets.capabilities import Core, MatrixUnit
from clinfer.targets.mobile_costs import UNKNOWN, MobileCosts

_GPU = {
    "fast_local_memory": True,
    "async_copies": False,
    "three_input_logic": False,
    "matrix_instructions": False,
    "approximations": False,
    "decay": "exp",
    "addressable_registers": True,
}
_CAPABILITIES: dict[str, dict[str, object]] = {
    "cpu": _GPU | {"decay": "decay_float"},
    "desktop": _GPU,
    "mobile": _GPU | {"fast_local_memory": False, "addressable_registers": False},
    "nvidia": _GPU
    | {"async_copies": True, "three_input_logic": True, "matrix_instructions": True}
    | {"approximations": True, "decay": "native_exp"},
}
"""What a target of each family has unless it is told otherwise."""
_OF_FAMILY: Any = None

FAMILIES = tuple(_CAPABILITIES)


@dataclass(frozen=True)
class Target:
    """What the compiler may assume of a device. Kernels and passes ask for capabilities, and never for a name."""

    family: str
    """Gives the defaults of some capabilities, and is part of a tuning key."""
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
    asks_for_avx512: bool = False
    """Whether the CPU has AVX-512 and the compiler uses it only for functions that ask."""
    pair_product: str = ""
    """The CPU's instruction, if any, that multiplies 16-bit numbers and adds them in pairs."""
    multiplies_by_lane: bool = False
    """Whether a CPU multiplies a vector by one lane of another, as Arm's does, and never by a number in memory."""
    byte_dots: tuple[str, ...] = ()
    """An Arm CPU's instructions that multiply signed bytes: "sdot", and perhaps "smmla"."""
    bfloat_dot: str = ""
    """The CPU's instruction, if any, that multiplies bfloat16 and adds them in pairs."""
    halved_units: bool = False
    """Whether the CPU's arithmetic is half as wide as its vectors, so that a narrower one takes less time."""
    half_conversion: bool = False
    """Whether the CPU has an instruction that turns a vector of halves into floats."""
    chains: bool = False
    """Whether kernels may be joined into the family's kind of chain."""
    half_arithmetic: bool = False
    image_types: frozenset[str] = frozenset()
    """The types that 2D images of four channels can hold."""
    image_side: int = 0
    correctly_rounded_division: bool = True
    """Whether `/` on floats is correctly rounded. OpenCL otherwise allows it 2.5 units of error."""
    max_parameter_size: int = 1024
    """Bytes for all the arguments of one kernel."""
    max_allocation: int = 1 << 62
    """Bytes in one buffer."""
    max_weights: int = 1 << 62
    """Bytes beyond which a layer's weights are split, even if they would fit in a buffer."""
    max_tile: int = 16
    """Vectors of sums that a GPU's work-item may keep in registers."""
    prefetch_bytes: int = 0
    """How far ahead of their use a chain may bring weights into the cache. 0 is not at all."""
    flush_period: int = 0
    """Launches after which the queue is flushed, so that the device starts while the host queues more. 0 is never."""
    longs: bool = True
    """Whether kernels may use 64-bit integers."""
    fused_multiply_add: bool = True
    """Whether `fma` is an instruction."""
    library_sines: bool = True
    """Whether the driver's `sin`, `cos` and `tan` may be called. Without `fma`, it may emulate that in them."""
    fast_local_memory: bool = _OF_FAMILY
    """Whether work-items gain by sharing data in local memory."""
    async_copies: bool = _OF_FAMILY
    """Whether a copy into local memory can bypass the registers, and overlap with arithmetic."""
    three_input_logic: bool = _OF_FAMILY
    """Whether one instruction, which the compiler must be asked for, masks a word and sets bits in it."""
    matrix_instructions: bool = _OF_FAMILY
    """Whether one instruction multiplies small matrices of halves."""
    warp_groups: bool = False
    """Whether four warps can multiply tiles straight from local memory, as Hopper's do."""
    approximations: bool = _OF_FAMILY
    """Whether division and some functions have quick forms, for results that are rounded to half precision."""
    decay: str = _OF_FAMILY
    """The quickest function that gives a float's exponential accurately, if that is not positive."""
    core: Core = field(default_factory=Core)
    sub_groups: str = ""
    """Defines `shuffle_span()`, a sub-group's size, and `shuffled_word(mine, bits)`, the value of the work-item whose
    number differs by those bits. Like the next four, it is empty where the device lacks the instruction."""
    integer_dot: str = ""
    """Defines `dot_bytes(left, right, sum)`, which adds the products of two words' bytes. The right ones are signed."""
    half_dot: str = ""
    """Defines `dot_halves(left, right, sum)`, which adds the products of two words' halves to a float."""
    block_reads: str = ""
    """Defines the attribute `SUB_GROUPS_OF_16`, the broadcast `from_lane(mine, lane)`, and `read_block(words)`, which
    gives each of the 16 every 16th of 128 words."""
    matrix_unit: MatrixUnit | None = None
    integer_dot_left: str = "int8"
    """The type of `dot_bytes`' left bytes."""
    addressable_registers: bool = _OF_FAMILY
    """Whether the compiler keeps a variable in registers though it is cast by a pointer, zeroed by `= {0}`, or
    indexed in a loop under `#pragma unroll`."""
    buffer_images: bool = False
    """Whether a kernel may read activations through an image that lies over their buffer."""
    maps_memory: bool = False
    """Whether inputs and outputs are best moved by mapping the arena."""
    replays: bool = False
    """Whether a run's launches may be recorded in a command buffer."""
    mobile: MobileCosts = UNKNOWN
    """For the templates that do without local memory."""

    def __post_init__(self) -> None:
        for name, value in _CAPABILITIES[self.family].items():
            if getattr(self, name) is _OF_FAMILY:
                object.__setattr__(self, name, value)

    @property
    def attributes(self) -> str:
        """For every function. Without this, LLVM splits AVX-512 vectors in two, and tiles overflow the registers."""
        if not self.clang or self.lanes != 16:
            return ""
        asked = ', target("avx512f,avx512vl,avx512bw,avx512dq")' * self.asks_for_avx512
        return f"__attribute__((min_vector_width(512){asked})) "

    def definitions(self, code: str) -> list[str]:
        """Of the instructions that the code names."""
        offered = {
            "shuffle_span(": self.sub_groups,
            "dot_bytes(": self.integer_dot,
            "dot_halves(": self.half_dot,
            "from_lane(": self.block_reads,
            "matrix_product(": self.matrix_unit.source if self.matrix_unit else "",
        }
        return [text for call, text in offered.items() if text and call in code]

    @property
    def byte_product(self) -> bool:
        """Whether the CPU also multiplies unsigned by signed bytes and adds them in fours."""
        return self.pair_product == "vpdpwssd"

    @property
    def left_bytes(self) -> tuple[str, ...]:
        """The types of byte that its products take as their left operand, the best first."""
        if self.pair_product:
            return ("uint8",) if self.byte_product else ("uint8", "int8")
        return (self.integer_dot_left,) if self.integer_dot or self.byte_dots else ("int8", "uint8")

    @property
    def cpu(self) -> bool:
        return self.family == "cpu"

    @property
    def contraction(self) -> str:
        """The name of the template for matrix products and convolutions."""
        return "blocked" if self.cpu else "tiled" if self.fast_local_memory else "direct"

    @property
    def row_product(self) -> str:
        """The name of the template, if any, for a few rows by packed weights. It takes a fused norm and gate."""
        return "streamed" if self.cpu else "split-k"

    @property
    def panel_width(self) -> int:
        """The columns that lie together in packed weights: a multiple of 16."""
        return max(16, 2 * self.lanes) if self.cpu else 16
