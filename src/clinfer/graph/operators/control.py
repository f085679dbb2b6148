"""Operators that run graphs of their own. Such a node has no value: `result` nodes pick what it yields."""

from typing import Any, NoReturn

import numpy as np

from clinfer.graph.operators.base import Kind, Operator, Signature, require
from clinfer.graph.tensor import Graph, Tensor

ROW_UNIT = 16
"""The rows that a loop reads or writes are padded to a multiple of the widest vector, which keeps each aligned."""
_NOTHING: Signature = (), np.dtype(np.bool_)


def row_length(size: int) -> int:
    return -(-size // ROW_UNIT) * ROW_UNIT


def _require_alike(before: Tensor, after: Tensor, what: str) -> None:
    fits = before.rank == after.rank and (before.shape, before.dtype) == (after.shape, after.dtype)
    require(fits, "{} is once {} and once {}", what, before, after)


def _infer_loop(*operands: Tensor, body: Graph, states: int, **attrs: Any) -> Signature:
    for before, after in zip(operands[:states], body.outputs.values(), strict=False):
        _require_alike(before, after, "a state of its loop")
    return _NOTHING


def _infer_branch(*operands: Tensor, bodies: tuple[Graph, Graph]) -> Signature:
    for one, other in zip(*(body.outputs.values() for body in bodies), strict=True):
        _require_alike(one, other, "a result of its branches")
    return _NOTHING


def _infer_result(control: Tensor, *, index: int) -> Signature:
    result = list(bodies_of(control)[0].outputs.values())[index]
    if control.op == "loop" and index >= control.attrs["states"]:
        return (control.attrs["count"], row_length(result.size)), result.dtype
    return result.shape, result.dtype


def bodies_of(node: Tensor) -> tuple[Graph, ...]:
    return (node.attrs["body"],) if node.op == "loop" else tuple(node.attrs.get("bodies", ()))


def _needs_evaluate(*arrays: object, **attrs: object) -> NoReturn:
    raise TypeError("control flow is computed by `evaluate`")


OPERATORS: dict[str, Operator] = {
    # Operands are `states` first values, `scanned` tensors of [count, row], then what the body reads as it is. The body
    # takes them in that order, a row at a time, and yields the next states and then a row of each further result.
    # If `backwards`, the last row comes first. If `conditional`, the loop ends early once its first state is false.
    "loop": Operator(Kind.CONTROL, _infer_loop, _needs_evaluate),
    # Runs the first of `bodies` if the first operand is true, or else the second. Both take the other operands.
    "branch": Operator(Kind.CONTROL, _infer_branch, _needs_evaluate),
    "result": Operator(Kind.CONTROL, _infer_result, _needs_evaluate),
}
