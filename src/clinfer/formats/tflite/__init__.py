"""TFLite files into the graph's vocabulary."""

from clinfer.errors import UnsupportedError
from clinfer.formats.files import Bytes
from clinfer.formats.model import Model, TensorInfo, unsupported_message
from clinfer.formats.tflite.program import StagedSubgraph, by_position
from clinfer.formats.tflite.reader import read_entry
from clinfer.formats.tflite.structure import Slot, Subgraph
from clinfer.formats.tflite.support import host_nodes, refusals

__all__ = ["load_tflite"]


def load_tflite(data: Bytes, signature: str | None = None) -> Model:
    entry = read_entry(data, signature)
    subgraphs = _reachable(entry.subgraph)
    problems = [problem for subgraph in subgraphs for problem in refusals(subgraph)]
    if problems:
        raise UnsupportedError(unsupported_message(problems))

    called: dict[Subgraph, StagedSubgraph] = {}
    called |= {subgraph: StagedSubgraph(by_position(subgraph), called) for subgraph in subgraphs[1:]}
    layers = tuple(operator.layer for subgraph in subgraphs for operator in subgraph.operators)
    return Model(
        format="tflite",
        inputs=tuple(_info(name, slot) for name, slot in entry.inputs.items()),
        outputs=tuple(_info(name, slot) for name, slot in entry.outputs.items()),
        start=StagedSubgraph(entry, called).start,
        layers=layers,
        host_nodes=tuple(host_nodes(subgraphs)),
    )


def _reachable(main: Subgraph) -> list[Subgraph]:
    found, waiting = {main: None}, [main]
    while waiting:
        new = [each for operator in waiting.pop().operators for each in operator.subgraphs if each not in found]
        found |= dict.fromkeys(new)
        waiting += dict.fromkeys(new)
    return list(found)


def _info(name: str, slot: Slot) -> TensorInfo:
    """The file does not say which free extents are equal, so each has a name of its own."""
    pairs = enumerate(zip(slot.shape, slot.signature, strict=True))
    shape = tuple(f"{name}_dim{axis}" if declared < 0 else extent for axis, (extent, declared) in pairs)
    return TensorInfo(name, shape, slot.dtype, slot.quantization)
