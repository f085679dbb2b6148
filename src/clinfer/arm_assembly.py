"""Arm's dot products as inline assembly in OpenCL C.

LLVM 15 cannot be told of them from inside a program, and PoCL then drops them in silence. So they are given as machine
words, into which the assembler puts the registers' numbers.
"""

OPCODES = {"sdot": 0x4F80E000, "bfdot": 0x4F40F000, "smmla": 0x4E80A400}
"""The first two take one word of their second factor for every lane."""

_NUMBERS = ",".join(map(str, range(32)))
_NUMBERING = rf".ifndef .Lnumber_v0\n.irp n,{_NUMBERS}\n.set .Lnumber_v\\n, \\n\n.endr\n.endif\n"


def arm_dot(instruction: str, total: object, first: object, second: object, lane: int = 0) -> str:
    opcode = OPCODES[instruction] | lane % 2 << 21 | lane // 2 << 11
    word = f"{opcode:#x} + .Lnumber_%0 + 32 * .Lnumber_%1 + 65536 * .Lnumber_%2"
    return f'__asm__("{_NUMBERING}.inst {word}" : "+w"({total}) : "w"({first}), "w"({second})); // {instruction}'
