"""Operators that the host drives: results whose size depends on data, and control flow that the device cannot take."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clinfer.formats.tflite.detection import detection_post_process, non_max_suppression
from clinfer.formats.tflite.structure import FileOperator
from clinfer.graph import Array
from clinfer.graph.limits import Rounds, require_change
from clinfer.graph.operators.base import require

Call = Callable[[Sequence[Array]], list[Array]]


def _holds(condition: Sequence[Array]) -> bool:
    require(len(condition) == 1 and condition[0].size == 1, "its condition must be one value")
    return bool(condition[0].item())


def _if(then: Call, otherwise: Call, inputs: list[Array], rounds: Rounds) -> list[Array]:
    return (then if _holds(inputs[:1]) else otherwise)(inputs[1:])


def _while(condition: Call, body: Call, state: list[Array], rounds: Rounds) -> list[Array]:
    while _holds(condition(state)):
        rounds.take()
        state, previous = body(state), state
        rounds.note_shapes(previous, state)
        require_change(previous, state)
    return state


def _unique(operator: FileOperator, inputs: list[Array]) -> list[Array]:
    """In order of first appearance."""
    values, firsts, places = np.unique(inputs[0], return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(firsts)
    return [values[order], np.argsort(order)[places]]


CONTROL_FLOW: dict[str, Callable[..., Sequence[Any]]] = {"IF": _if, "WHILE": _while}

HOST_OPERATORS: dict[str, Callable[[FileOperator, list[Array]], Sequence[Any]]] = {
    "WHERE": lambda operator, inputs: [np.argwhere(inputs[0])],
    "UNIQUE": _unique,
    "NON_MAX_SUPPRESSION_V4": non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": non_max_suppression,
    "TFLite_Detection_PostProcess": detection_post_process,
}
