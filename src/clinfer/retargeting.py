"""Hopper's own instructions, in programs that NVIDIA's OpenCL compiler builds for the plain `sm_90`.

That target refuses them. But a program's binary is PTX text, with the comments of inline assembly still in it. So such
an instruction is written behind a comment's mark, and the text is built again without the marks, for `sm_90a`.
"""

import re

MARK = "//sm_90a "
"""Hides the rest of a line of assembly from the first build."""


def retargeted(ptx: bytes) -> bytes:
    if b"setmaxnreg" in ptx:  # It is ignored unless the kernel starts with all the registers that it may have.
        ptx = re.sub(rb"\.reqntid", b".minnctapersm 1\n.reqntid", ptx)
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(MARK.encode(), b"")
