"""A CPU's instructions that multiply several narrow numbers in each lane, and add them to that lane's sum."""

from typing import NamedTuple

from clinfer.arm_assembly import OPCODES, arm_dot
from clinfer.kernels.values import Memory, Value, lanes_of, vector_type


class Dot(NamedTuple):
    """One way to take `taken` k at once, of a `left` type. With no `instruction` it is plain OpenCL C."""

    instruction: str
    taken: int
    left: str

    @property
    def pairs_rows(self) -> bool:
        """Whether it multiplies two rows by two columns."""
        return self.instruction == "smmla"

    def left_memory(self, name: str) -> Memory:
        """For a copy of the left operand."""
        return Memory(name, self.left, "__local", is_bfloat16=self.left == "ushort" and self.taken > 1)

    def add(self, total: Value, word: Value, weights: Value, lane: int | None = None) -> str:
        """`word` is a row's next 32 bits, or for `pairs_rows` two rows' next 64. `weights` are words too.

        With a `lane`, it is that one of four words.
        """
        if self.pairs_rows:
            return arm_dot(self.instruction, total, word, weights)
        if self.instruction in OPCODES:
            return arm_dot(self.instruction, total, weights, f"as_float({word})" if lane is None else word, lane or 0)
        word = word if lane is None else Value(lanes_of(word)[lane], word.scalar)
        left, words = word.spread(total.lanes), vector_type("int", total.lanes)
        if not self.instruction:
            low, high = (
                " * ".join(f"as_{total.type}({each} {part})" for each in (left, weights))
                for part in ("<< 16", "& -65536")
            )
            return f"{total} += {low};\n{total} += {high};"
        if self.instruction in ("vpdpwssd", "vpdpbusd", "vdpbf16ps"):
            return f'__asm__("{self.instruction} %2, %1, %0" : "+v"({total}) : "v"({left}), "v"({weights}));'
        widening = f'__asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(sums), "v"(({words})(0x10001)));'
        return f"""{{
            {words} sums;
            __asm__("{self.instruction} %2, %1, %0" : "=v"(sums) : "v"({left}), "v"({weights}));
            {widening * (self.instruction == "vpmaddubsw")}
            {total} += sums;
        }}"""


def widening_product(total: str, factors: Value, weights: Value, lane: int) -> str:
    """Arm's product of 16 bits into 32. Only the first sixteen registers can give it a lane."""
    assembly = f"smlal %0.4s, %1.4h, %2.h[{lane}]"
    whole = f"__builtin_shufflevector({factors.spread(4)}, (short4)(0), 0, 1, 2, 3, -1, -1, -1, -1)"
    return f'__asm__("{assembly}" : "+w"({total}) : "w"({weights}), "x"({whole}));'
