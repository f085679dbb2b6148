"""A model's own functions, and what calling them would amount to."""

from clinfer.formats.onnx.wire import Message
from clinfer.graph.limits import MAX_NESTING, MAX_NODES, within
from clinfer.graph.operators.base import require


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Functions:
    """A model's own functions, by name."""

    def __init__(self, model: Message) -> None:
        self._by_name = {(domain_of(each.text(10)), each.text(1), each.text(13)): each for each in model.messages(25)}
        self._sizes: dict[Message, int | None] = {}
        """The nodes that a call stands for. None while they are being counted."""

    def called_by(self, node: Message) -> Message | None:
        return self._by_name.get((domain_of(node.text(7)), node.text(4), node.text(8))) if self._by_name else None

    def check_expansion(self, graph: Message) -> None:
        """Counts without expanding, since a few functions that each call the next twice make any number of nodes."""
        if self._by_name:
            self._size(graph, 1, 0)

    def _size(self, owner: Message, number: int, depth: int) -> int:
        within(depth, MAX_NESTING, "the nesting of subgraphs and functions")
        total = len(owner.chunks(number))
        within(total, MAX_NODES, "nodes")
        for node in owner.messages(number):
            total += sum(self._size(each.message(6), 1, depth + 1) for each in node.messages(5) if 6 in each)
            if (function := self.called_by(node)) is not None:
                if function not in self._sizes:
                    self._sizes[function] = None
                    self._sizes[function] = self._size(function, 7, depth + 1)
                require(self._sizes[function] is not None, "the function {!r} calls itself", function.text(1))
                total += self._sizes[function] or 0
            within(total, MAX_NODES, "nodes, with functions expanded")
        return total
