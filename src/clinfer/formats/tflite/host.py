"""Operators that the host drives: control flow, and those whose results have a size that depends on data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clinfer.errors import ModelError
from clinfer.formats.tflite.detection import detection_post_process, non_max_suppression
from clinfer.formats.tflite.structure import Operator
from clinfer.graph import Array

MAX_ITERATIONS = 1_000_000

Call = Callable[[Sequence[Array]], list[Array]]


def _if(then: Call, otherwise: Call, inputs: list[Array]) -> list[Array]:
    return (then if inputs[0].item() else otherwise)(inputs[1:])


def _while(condition: Call, body: Call, state: list[Array]) -> list[Array]:
    for _ in range(MAX_ITERATIONS):
        if not condition(state)[0].item():
            return state
        state, previous = body(state), state
        if all(map(np.array_equal, state, previous)):
            raise ModelError("the loop would never end: its body changes nothing")
    raise ModelError(f"the loop has not ended after {MAX_ITERATIONS:,} rounds, the limit")


def _unique(operator: Operator, inputs: list[Array]) -> list[Array]:
    """In order of first appearance."""
    values, firsts, places = np.unique(inputs[0], return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(firsts)
    return [values[order], np.argsort(order)[places]]


CONTROL_FLOW: dict[str, Callable[..., Sequence[Any]]] = {"IF": _if, "WHILE": _while}

HOST_OPERATORS: dict[str, Callable[[Operator, list[Array]], Sequence[Any]]] = {
    "WHERE": lambda operator, inputs: [np.argwhere(inputs[0])],
    "UNIQUE": _unique,
    "NON_MAX_SUPPRESSION_V4": non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": non_max_suppression,
    "TFLite_Detection_PostProcess": detection_post_process,
}
