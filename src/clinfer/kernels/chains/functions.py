"""What chains share: each kernel becomes a function of its work-group's number, with its local arrays in a pool."""

from collections.abc import Sequence

from clinfer.kernels.writer import KernelCode


def local_words(code: KernelCode) -> int:
    return sum(array.words for array in code.local_arrays)


def parameters_of(pointers: Sequence[str]) -> str:
    return ", ".join([*pointers, "__global int* fault", "const int launch", "__local uint4* pool"])


def arrays_in_pool(code: KernelCode) -> str:
    lines, start = [], 0
    for array in code.local_arrays:
        pointer = f"__local {array.type} (*const {array.name}){array.inner}"
        lines.append(f"{pointer} = (__local {array.type} (*){array.inner})(pool + {start});")
        start += array.words
    return "\n".join(lines)
