"""A CPU's instructions that multiply several narrow numbers in each lane, and add them to that lane's sum."""

from typing import NamedTuple

from clinfer.kernels.values import Memory, Value, vector_type

_ARM = {
    "sdot": ("dotprod", "%0.4s, %1.16b, %2.4b[0]"),
    "bfdot": ("bf16", "%0.4s, %1.8h, %2.2h[0]"),
    "smmla": ("i8mm", "%0.4s, %2.16b, %1.16b"),
}
"""The extension that the assembler must be told of, and the operands."""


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

    def add(self, total: Value, word: Value, weights: Value) -> str:
        """`word` is a row's next 32 bits, or for `pairs_rows` two rows' next 64. `weights` are words too."""
        if self.instruction in _ARM:
            extension, operands = _ARM[self.instruction]
            left = word if self.pairs_rows else f"as_float({word})"
            assembly = f".arch armv8.2-a+{extension}\\n{self.instruction} {operands}"
            return f'__asm__("{assembly}" : "+w"({total}) : "w"({weights}), "w"({left}));'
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
