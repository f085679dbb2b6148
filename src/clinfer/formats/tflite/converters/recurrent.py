"""Recurrent layers, unrolled over time. Quantized ones other than the 8-bit LSTM are worked out in floats."""

from collections.abc import Callable, Sequence

from tflite import LSTMKernelType

from clinfer.errors import UnsupportedError
from clinfer.formats.tflite.activation import activate
from clinfer.formats.tflite.converters import lstm_inputs as at
from clinfer.formats.tflite.converters.integer_lstm import IntegerLstm, is_integer_lstm
from clinfer.formats.tflite.node import Converter, Node
from clinfer.graph import Tensor, compose
from clinfer.graph.limits import MAX_STEPS, within
from clinfer.graph.operators.base import require

Cell = Callable[[Tensor], Tensor]
"""Takes one step's share of the projected input and gives its output. It keeps its own state."""


def _times(node: Node, x: Tensor, weights: Tensor) -> Tensor:
    return node.b.matmul(x, node.b.transpose(weights, (1, 0)))


def _unrolled(node: Node, projected: Tensor, cell: Cell, backward: bool = False) -> Tensor:
    b, time = node.b, 0 if node.option("TimeMajor") else 1
    if projected.rank == 2:
        return node.stored(cell(projected))
    require(projected.rank == 3, "its input must have 2 or 3 axes")
    require(projected.shape[time], "its sequence is empty")
    within(projected.shape[time], MAX_STEPS, "its steps")
    direction = -1 if backward else 1
    outputs = [cell(b.gather(projected, b.constant(step), time)) for step in range(projected.shape[time])[::direction]]
    return node.stored(compose.stack(b, outputs[::direction], time))


def _initial(node: Node, index: int, width: int) -> Tensor:
    """A state at rest suits any batch, whichever the file was made for."""
    return node.b.full((1, width), 0, "float32") if node.slot(index).is_state else node.real(index)


def _lstm(node: Node, shift: int = 0, state: int = at.STATE, norms: bool = True, backward: bool = False) -> Tensor:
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
    output, memory = _initial(node, state, state_weights.shape[1]), _initial(node, state + 1, width)

    def clipped(x: Tensor, option: str) -> Tensor:
        return b.clip(x, -node.option(option), node.option(option)) if node.option(option) > 0 else x

    def gate_input(sums: Tensor, gate: int) -> Tensor:
        x = b.slice_axis(sums, -1, gates.index(gate) * width, (gates.index(gate) + 1) * width)
        if gate in at.PEEPHOLES and node.has(shift + at.PEEPHOLES[gate]):
            x = b.add(x, b.mul(memory, node.real(shift + at.PEEPHOLES[gate])))
        if not normed:
            return x
        scaled = b.mul(compose.standardize(b, x, [-1], 1e-8), node.real(at.NORM_WEIGHTS + gate))
        return b.add(scaled, node.real(at.BIASES + gate))

    def cell(x: Tensor) -> Tensor:
        nonlocal output, memory
        sums = b.add(x, _times(node, output, state_weights))
        forget = b.apply("sigmoid", gate_input(sums, 1))
        admit = b.apply("sigmoid", gate_input(sums, 0)) if 0 in gates else b.sub(1, forget)
        news = activate(b, gate_input(sums, 2), activation)
        memory = clipped(b.add(b.mul(forget, memory), b.mul(admit, news)), "CellClip")
        output = b.mul(b.apply("sigmoid", gate_input(sums, 3)), activate(b, memory, activation))
        if node.has(shift + at.PROJECTION):
            output = _times(node, output, node.real(shift + at.PROJECTION))
            if node.has(shift + at.PROJECTION + 1):
                output = b.add(output, node.real(shift + at.PROJECTION + 1))
            output = clipped(output, "ProjClip")
        return output

    return _unrolled(node, projected if normed else b.add(projected, joined(at.BIASES)), cell, backward)


def _integer_lstm(node: Node) -> Tensor:
    layer = IntegerLstm(node)
    output, memory = layer.initial()

    def cell(x: Tensor) -> Tensor:
        nonlocal output, memory
        output, memory = layer.step(x, output, memory)
        return output

    return layer.stored(_unrolled(node, layer.projected(), cell))


def _rnn(node: Node, first: int = 1, backward: bool = False) -> Tensor:
    """From `first` on, the inputs are the input's weights, the state's weights, the bias and the state."""
    b, state_weights = node.b, node.real(first + 1)
    output = _initial(node, first + 3, state_weights.shape[1])

    def cell(x: Tensor) -> Tensor:
        nonlocal output
        output = activate(b, b.add(x, _times(node, output, state_weights)), node.option("FusedActivationFunction"))
        return output

    return _unrolled(node, b.add(_times(node, node.real(0), node.real(first)), node.real(first + 2)), cell, backward)


def _both_ways(node: Node, auxiliary: int, outputs: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    if node.has(auxiliary):
        raise UnsupportedError("an auxiliary input is not supported")
    return node.b.concat(outputs, -1) if node.option("MergeOutputs") else outputs


def _bidirectional_lstm(node: Node) -> Tensor | Sequence[Tensor]:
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
