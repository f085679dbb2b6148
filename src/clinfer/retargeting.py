"""Hopper's own instructions, in programs that NVIDIA's OpenCL compiler builds for the plain `sm_90`.

That target refuses them. But a program's binary is PTX text, with the comments of inline assembly still in it. So such
an instruction is written behind a comment's mark, and the text is built again without the marks, for `sm_90a`.
"""

import re

MARK = "//sm_90a "
"""Hides the rest of a line of assembly from the first build."""
UNFINISHED = "trap; // until it is retargeted"
"""Starts the code that has such lines. The first build then drops that code, and could never give wrong results."""


def retargeted(ptx: bytes) -> bytes:
    return (
        re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx)
        .replace(MARK.encode(), b"")
        .replace(UNFINISHED.encode(), b"")
    )
