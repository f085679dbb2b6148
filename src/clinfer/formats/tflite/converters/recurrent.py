"""Recurrent layers, as loops over time. Quantized ones other than the 8-bit LSTM are worked out in floats."""

from collections.abc import Callable, Sequence

from tflite import LSTMKernelType

from clinfer.errors import UnsupportedError
from clinfer.formats.tflite.activation import activate
from clinfer.formats.tflite.converters import lstm_inputs as at
from clinfer.formats.tflite.converters.integer_lstm import IntegerLstm, is_integer_lstm
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.graph import Tensor, compose
from clinfer.graph.control import recurrence_over
from clinfer.graph.operators.base import require

Cell = Callable[..., Sequence[Tensor]]
"""From one step's share of the projected input, and the states, to the next states. The first is also the output."""


def _times(node: OperatorView, x: Tensor, weights: Tensor) -> Tensor:
    return node.b.matmul(x, node.b.transpose(weights, (1, 0)))


def _over_time(
    node: OperatorView, projected: Tensor, cell: Cell, states: Sequence[Tensor], backward: bool = False
) -> Tensor:
    b, time = node.b, 0 if node.option("TimeMajor") else 1
    if projected.rank == 2:
        return node.stored(cell(projected, *states)[0])
    require(projected.rank == 3, "its input must have 2 or 3 axes")
    require(projected.shape[time], "its sequence is empty")

    def step(states: list[Tensor], given: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        following = cell(*given, *states)
        return following, following[:1]

    _, (outputs,) = recurrence_over(b, states, [b.move_axis(projected, time, 0)], step, backward)
    return node.stored(b.move_axis(outputs, 0, time))


def _initial(node: OperatorView, index: int, width: int) -> Tensor:
    """A state at rest suits any batch, whichever the file was made for."""
    return node.b.full((1, width), 0, "float32") if node.slot(index).is_state else node.real(index)


def _lstm(
    node: OperatorView, shift: int = 0, state: int = at.STATE, norms: bool = True, backward: bool = False
) -> Tensor:
    """`shift` is how much later than usual the weights are among the inputs."""
    if node.option("KernelType") != LSTMKernelType.FULL or node.option("DiagonalRecurrentTensors"):
        raise UnsupportedError("only the full LSTM, with matrices as weights, is supported")
    if is_integer_lstm(node):
        return _integer_lstm(node)
    b, activation = node.b, node.option("FusedActivationFunction")
    gates = range(0 if node.has(shift + at.INPUT_WEIGHTS) else 1, 4)  # An absent input gate is 1 − the forget gate.
    normed = norms and node.has(at.NORM_WEIGHTS + 1)

    def joined(first: int) -> Tensor:
        return b.concat([node.real(shift + first + gate) for gate in gates], 0)

    projected, state_weights = _times(node, node.real(0), joined(at.INPUT_WEIGHTS)), joined(at.STATE_WEIGHTS)
    width = state_weights.shape[0] // len(gates)
    states = _initial(node, state, state_weights.shape[1]), _initial(node, state + 1, width)

    def clipped(x: Tensor, option: str) -> Tensor:
        return b.clip(x, -node.option(option), node.option(option)) if node.option(option) > 0 else x

    def gate_input(sums: Tensor, gate: int, memory: Tensor) -> Tensor:
        x = b.slice_axis(sums, -1, gates.index(gate) * width, (gates.index(gate) + 1) * width)
        if gate in at.PEEPHOLES and node.has(shift + at.PEEPHOLES[gate]):
            x = b.add(x, b.mul(memory, node.real(shift + at.PEEPHOLES[gate])))
        if not normed:
            return x
        scaled = b.mul(compose.standardize(b, x, [-1], 1e-8), node.real(at.NORM_WEIGHTS + gate))
        return b.add(scaled, node.real(at.BIASES + gate))

    def cell(x: Tensor, output: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        sums = b.add(x, _times(node, output, state_weights))
        forget = b.apply("sigmoid", gate_input(sums, 1, memory))
        admit = b.apply("sigmoid", gate_input(sums, 0, memory)) if 0 in gates else b.sub(1, forget)
        news = activate(b, gate_input(sums, 2, memory), activation)
        memory = clipped(b.add(b.mul(forget, memory), b.mul(admit, news)), "CellClip")
        output = b.mul(b.apply("sigmoid", gate_input(sums, 3, memory)), activate(b, memory, activation))
        if node.has(shift + at.PROJECTION):
            output = _times(node, output, node.real(shift + at.PROJECTION))
            if node.has(shift + at.PROJECTION + 1):
                output = b.add(output, node.real(shift + at.PROJECTION + 1))
            output = clipped(output, "ProjClip")
        return output, memory

    return _over_time(node, projected if normed else b.add(projected, joined(at.BIASES)), cell, states, backward)


def _integer_lstm(node: OperatorView) -> Tensor:
    layer = IntegerLstm(node)
    return layer.stored(_over_time(node, layer.projected(), layer.step, layer.initial()))


def _rnn(node: OperatorView, first: int = 1, backward: bool = False) -> Tensor:
    """From `first` on, the inputs are the input's weights, the state's weights, the bias and the state."""
    b, state_weights = node.b, node.real(first + 1)

    def cell(x: Tensor, output: Tensor) -> list[Tensor]:
        return [activate(b, b.add(x, _times(node, output, state_weights)), node.option("FusedActivationFunction"))]

    projected = b.add(_times(node, node.real(0), node.real(first)), node.real(first + 2))
    return _over_time(node, projected, cell, [_initial(node, first + 3, state_weights.shape[1])], backward)


def _both_ways(node: OperatorView, auxiliary: int, outputs: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    if node.has(auxiliary):
        raise UnsupportedError("an auxiliary input is not supported")
    return node.b.concat(outputs, -1) if node.option("MergeOutputs") else outputs


def _bidirectional_lstm(node: OperatorView) -> Tensor | Sequence[Tensor]:
    forward, backward = _lstm(node, 0, 35, norms=False), _lstm(node, 17, 37, norms=False, backward=True)
    return _both_ways(node, 39, [forward, backward])


CONVERTERS: dict[str, Converter] = {
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "RNN": _rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
    "BIDIRECTIONAL_SEQUENCE_RNN": lambda node: _both_ways(node, 9, [_rnn(node), _rnn(node, 5, backward=True)]),
}
