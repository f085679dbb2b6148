"""TFLite files into the graph's vocabulary."""

from collections.abc import Iterator

from clinfer.errors import UnsupportedError
from clinfer.formats.model import HostNode, Model, TensorInfo, unsupported_message
from clinfer.formats.tflite.converters import CONVERTERS
from clinfer.formats.tflite.host import CONTROL_FLOW, HOST_OPERATORS
from clinfer.formats.tflite.program import Program, by_position
from clinfer.formats.tflite.reader import read_entry
from clinfer.formats.tflite.structure import Operator, Slot, Subgraph
from clinfer.graph import Layer

__all__ = ["load_tflite", "operator_support"]

_HOST_REASONS = {
    **dict.fromkeys(CONTROL_FLOW, "control flow, whose subgraphs run on the device"),
    **dict.fromkeys(HOST_OPERATORS, "the size of its result depends on data"),
}


def load_tflite(data: memoryview, signature: str | None = None) -> Model:
    entry = read_entry(data, signature)
    subgraphs = _reachable(entry.subgraph)
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    problems = [(operator.layer, reason) for operator in operators if (reason := _refusal(operator))]
    problems = problems or list(_unusable_ends(subgraphs))
    if problems:
        raise UnsupportedError(unsupported_message(problems))

    called: dict[Subgraph, Program] = {}
    called |= {subgraph: Program(by_position(subgraph), called) for subgraph in subgraphs[1:]}
    layers = tuple(operator.layer for operator in operators)
    on_host = (layer for layer in layers if layer.operator in _HOST_REASONS)
    return Model(
        format="tflite",
        inputs=tuple(_info(name, slot) for name, slot in entry.inputs.items()),
        outputs=tuple(_info(name, slot) for name, slot in entry.outputs.items()),
        start=Program(entry, called).start,
        layers=layers,
        host_nodes=tuple(HostNode(layer, _HOST_REASONS[layer.operator], drives=True) for layer in on_host),
    )


def operator_support() -> dict[str, str]:
    """Every operator that is accepted, and where it runs."""
    support = dict.fromkeys(CONVERTERS, "device") | {name: f"host: {why}" for name, why in _HOST_REASONS.items()}
    return dict(sorted(support.items()))


def _reachable(main: Subgraph) -> list[Subgraph]:
    found, waiting = {main: None}, [main]
    while waiting:
        new = [each for operator in waiting.pop().operators for each in operator.subgraphs if each not in found]
        found |= dict.fromkeys(new)
        waiting += dict.fromkeys(new)
    return list(found)


def _refusal(operator: Operator) -> str | None:
    name = operator.layer.operator
    if name in ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"):
        return "state that lasts from run to run is not supported; export it as inputs and outputs"
    if name.startswith("Flex"):
        return "it needs TensorFlow itself; convert the model with builtin operators only"
    if name not in CONVERTERS and name not in _HOST_REASONS:
        return "the operator is not supported"
    return next((slot.unsupported for slot in (*operator.inputs, *operator.outputs) if slot and slot.unsupported), None)


def _unusable_ends(subgraphs: list[Subgraph]) -> Iterator[tuple[Layer, str]]:
    for subgraph in subgraphs:
        for role, slots in (("input", subgraph.inputs), ("output", subgraph.outputs)):
            yield from ((Layer(slot.name, role), slot.unsupported) for slot in slots if slot.unsupported)


def _info(name: str, slot: Slot) -> TensorInfo:
    """The file does not say which free extents are equal, so each has a name of its own."""
    pairs = enumerate(zip(slot.shape, slot.signature, strict=True))
    shape = tuple(f"{name}_dim{axis}" if declared < 0 else extent for axis, (extent, declared) in pairs)
    return TensorInfo(name, shape, slot.dtype, slot.quantization)
