"""Has bytes pass between kernels, in place of the wider numbers that are made of them.

Fusion computes a node as early as it can, so the kernel that rounds a value would also widen it for its readers.
"""

from collections.abc import Callable, Container, Sequence

from clinfer.compiler.fusion import Group, stored
from clinfer.compiler.passes.quantization import BYTES
from clinfer.graph import DType, Tensor
from clinfer.graph.tensor import ancestry

_WIDENING = (
    "reshape",
    "cast",
    "add",
    "sub",
    "mul",
    "mul_high_rounded",
    "mul_high_away",
    "shift_right",
    "shift_right_rounded",
)
_LONGEST = 7
"""The most operators that a reader takes over."""


def store_bytes(groups: Sequence[Group], results: Container[Tensor], storage: Callable[[Tensor], DType]) -> list[Group]:
    """Changes the groups, and gives those that still store something."""
    readers: dict[Tensor, list[Group]] = {}
    for group in groups:
        for tensor in group.inputs:
            readers.setdefault(tensor, []).append(group)
    for group in (each for each in groups if each.is_kernel):
        for wide in [each for each in group.outputs if each not in results]:
            source, steps = _widened_from(wide, group)
            is_plain = [each.op for each in steps if each.op != "reshape"] == ["cast"] and wide.dtype == "int32"
            if source is None or not (is_plain or storage(wide).itemsize > 1):
                continue
            if not all(_can_widen(reader, wide, is_plain) for reader in readers[wide]):
                continue
            group.outputs.remove(wide)
            group.outputs += [source] * (source in group.members and source not in group.outputs)
            for reader in readers[wide]:
                del reader.inputs[wide]
                reader.inlined.update(dict.fromkeys(steps))
                reader.inputs.update(dict.fromkeys((source, *(x for each in steps for x in each.inputs[1:]))))
    return [group for group in groups if group.outputs]


def _widened_from(wide: Tensor, group: Group) -> tuple[Tensor | None, list[Tensor]]:
    """The bytes, if any, that the group could store or reads, and the cheap steps that lead from them to `wide`."""
    steps, node = list[Tensor](), wide
    while node.dtype.name not in BYTES or node.op == "reshape":
        is_cheap = node.op in _WIDENING and all(each.constant and each.size == 1 for each in node.inputs[1:])
        if not is_cheap or len(steps) == _LONGEST or not (node in group.members or node in group.inlined):
            return None, []
        steps.append(node)
        node = node.inputs[0]
    return node if steps and (node in group.members or node in group.inputs) else None, steps


def _can_widen(reader: Group, wide: Tensor, is_plain: bool) -> bool:
    """Products read an operand many times over, and copy it as it lies. A concatenation may be written in place."""
    anchor = reader.anchor
    if not reader.is_kernel or anchor.op in ("concat", "scatter", "put"):
        return False
    if anchor.op not in ("conv", "matmul", "attention") or (is_plain and anchor.dtype == wide.dtype):
        return True
    return wide not in map(stored, ancestry(anchor.inputs, reader.inlined))
