"""RNN, GRU and LSTM: one matrix product for the inputs of all steps, then a loop over the steps."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.converters.elementwise import ACTIVATIONS
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.control import recurrence_over
from clinfer.graph.operators.base import require

Activation = Callable[[Tensor], Tensor]


def affine(b: StageBuilder, x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return b.add(b.mul(x, alpha), beta)


def scaled_tanh(b: StageBuilder, x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return b.mul(b.apply("tanh", b.mul(x, beta)), alpha)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name.lower(): function for name, function in ACTIVATIONS.items()},
    "sigmoid": lambda b, x: b.apply("sigmoid", x),
    "tanh": lambda b, x: b.apply("tanh", x),
    "affine": affine,
    "scaledtanh": scaled_tanh,
}
_TAKE_BETA = ("affine", "scaledtanh", "hardsigmoid")
_TAKE_ALPHA = (*_TAKE_BETA, "leakyrelu", "thresholdedrelu", "elu")
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(b: StageBuilder, node: Node, usual: list[str]) -> Iterator[Activation]:
    """The alphas and betas are dealt out, in order, to the functions that take them."""
    supplies = {name: list(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    for name in map(str.lower, node.get("activations") or usual):
        require(name in _FUNCTIONS, "there is no activation {!r}", name)
        taken = [key for key, takers in (("alpha", _TAKE_ALPHA), ("beta", _TAKE_BETA)) if name in takers]
        yield functools.partial(_FUNCTIONS[name], b, **{key: supplies[key].pop(0) for key in taken if supplies[key]})


@dataclass
class _Cell:
    """One direction of a layer. A step takes the projected input, which includes the biases, and the state."""

    b: StageBuilder
    node: Node
    recurrence: Tensor
    """[hidden, gates × hidden]"""
    functions: list[Activation]
    peepholes: Tensor | None
    reset_bias: Tensor | None = None

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        hidden = self.recurrence.shape[0]
        return self.b.slice_axis(x, -1, first * hidden, (first + count) * hidden)

    def activate(self, which: int, x: Tensor) -> Tensor:
        limit = self.node.get("clip")
        return self.functions[which](x if limit is None else self.b.clip(x, -limit, limit))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activate(0, self.b.add(self.b.matmul(h, self.recurrence), x))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        b, late_reset = self.b, self.node.get("linear_before_reset")
        fed_back = b.matmul(h, self.recurrence if late_reset else self.gates(self.recurrence, 0, 2))
        update, reset = (self.activate(0, b.add(self.gates(x, at), self.gates(fed_back, at))) for at in (0, 1))
        if late_reset:
            recalled = self.gates(fed_back, 2)
            recalled = b.mul(reset, recalled if self.reset_bias is None else b.add(recalled, self.reset_bias))
        else:
            recalled = b.matmul(b.mul(reset, h), self.gates(self.recurrence, 2))
        candidate = self.activate(1, b.add(self.gates(x, 2), recalled))
        return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, h))]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        b = self.b
        sums = b.add(b.matmul(h, self.recurrence), x)

        def gate(at: int, cell: Tensor) -> Tensor:
            total = self.gates(sums, at)
            if self.peepholes is not None:
                total = b.add(total, b.mul(self.gates(self.peepholes, at), cell))
            return self.activate(0, total)

        admit = gate(0, c)
        keep = b.sub(1, admit) if self.node.get("input_forget") else gate(2, c)
        c = b.add(b.mul(keep, c), b.mul(admit, self.activate(1, self.gates(sums, 3))))
        return [b.mul(gate(1, c), self.functions[2](c)), c]


_KINDS: dict[str, tuple[Callable[..., list[Tensor]], list[str]]] = {
    "RNN": (_Cell.rnn, ["tanh"]),
    "GRU": (_Cell.gru, ["sigmoid", "tanh"]),
    "LSTM": (_Cell.lstm, ["sigmoid", "tanh", "tanh"]),
}


def _pick(b: StageBuilder, x: Tensor, at: int) -> Tensor:
    return b.reshape(b.slice_axis(x, 0, at, at + 1), x.shape[1:])


def _with_biases(cell: _Cell, projected: Tensor, biases: Tensor) -> Tensor:
    """Adds both the input's and the recurrence's biases, but for the one that a GRU's reset gate multiplies."""
    b, halves = cell.b, cell.b.reshape(biases, (2, -1))
    own, fed_back = _pick(b, halves, 0), _pick(b, halves, 1)
    if cell.node.get("linear_before_reset"):
        cell.reset_bias = cell.gates(fed_back, 2)
        fed_back = b.pad(cell.gates(fed_back, 0, 2), [(0, cell.reset_bias.size)])
    return b.add(projected, b.add(own, fed_back))


def _running(b: StageBuilder, lengths: Tensor, steps: int, batch: int) -> Tensor:
    """Whether each row's sequence has reached each step, as [steps, batch, 1]. A length out of range is an error."""
    require(lengths.shape == (batch,), "its sequence_lens has shape {}, for a batch of {}", lengths.shape, batch)
    lengths = b.cast(lengths, np.int32)
    # A gather checks its indices, but would count a negative one from the end.
    places = b.where(b.apply("less", lengths, 0), b.constant(steps + 1, np.int32), lengths)
    return b.apply("less", b.arange(steps, 0, 3), b.along(b.gather(b.arange(steps + 1), places, 0), 1, 3))


def _advance(
    cell: _Cell, step: Callable[..., list[Tensor]], state: list[Tensor], given: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """A row whose sequence is over keeps its state, and yields zeros."""
    (x, *running), b = given, cell.b
    new = step(cell, x, *state)
    if not running:
        return new, new[:1]
    return [b.where(running[0], *pair) for pair in zip(new, state, strict=True)], [b.where(running[0], new[0], 0)]


def recur(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    kind = node.op_type.removeprefix("DynamicQuantize")
    (step, usual), directions = _KINDS[kind], node.choice("direction", "forward", _DIRECTIONS)
    functions = list(_activations(b, node, usual * len(directions)))
    if batch_first := node.get("layout"):
        x, h, c = b.move_axis(x, 0, 1), h and b.move_axis(h, 0, 1), c and b.move_axis(c, 0, 1)
    steps, batch, _ = x.shape
    require(steps, "its sequence is empty")
    running = [] if lengths is None else [_running(b, lengths, steps, batch)]
    zeros = b.full((len(directions), batch, recurrence.shape[2]), 0, x.dtype)
    histories, finals = [], []
    for at, backwards in enumerate(directions):
        matrix = b.transpose(_pick(b, recurrence, at), (1, 0))
        cell = _Cell(b, node, matrix, functions[at * len(usual) :], peepholes and _pick(b, peepholes, at))
        projected = b.matmul(x, b.transpose(_pick(b, weights, at), (1, 0)))
        if biases is not None:
            projected = _with_biases(cell, projected, _pick(b, biases, at))
        state = [_pick(b, initial or zeros, at) for initial in ([h, c] if kind == "LSTM" else [h])]
        body = functools.partial(_advance, cell, step)
        state, (history,) = recurrence_over(b, state, [projected, *running], body, backwards)
        histories.append(history)
        if running:  # An empty sequence ends in zeros, not in its initial state.
            state = [b.where(_pick(b, running[0], 0), each, 0) for each in state]
        finals.append(state)
    y = compose.stack(b, histories, 1)
    last = (compose.stack(b, column, 1 if batch_first else 0) for column in zip(*finals, strict=True))
    return b.move_axis(y, 2, 0) if batch_first else y, *last


CONVERTERS: dict[str, Converter] = dict.fromkeys(_KINDS, recur)
