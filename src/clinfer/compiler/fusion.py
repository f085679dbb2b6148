"""Gathers nodes into groups, each of which becomes one kernel or one step on the host.

A node ends up in one of three ways. It anchors a group. It joins its producer's group, and is computed just before
the store. Or it is inlined: an expression that is computed again in the loads of whoever reads it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from clinfer.compiler.passes.forwarding import forwarding_views
from clinfer.compiler.passes.masks import mask_expressions
from clinfer.compiler.passes.resizes import resamples_innermost
from clinfer.compiler.passes.stacking import STACKED_PARTS
from clinfer.compiler.repeated_work import repeated_nodes
from clinfer.compiler.routes import MOST_PARTS, Route, routes_to
from clinfer.compiler.row_fusion import RowFusion, plan_rows
from clinfer.compiler.window_fusion import is_window, joins_window
from clinfer.graph import Graph, Layer, Tensor
from clinfer.graph.dims import is_symbolic, typical
from clinfer.graph.flops import flops
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.graph.operators.movement import VIEWS
from clinfer.targets.target import Target

MOST_MEMBERS = 96
MOST_BUFFERS = 48
"""Inputs and outputs. Each takes 16 of the 1,024 bytes of arguments that OpenCL promises."""
CHEAP = 4
"""An inlined expression up to this cost may be computed several times over."""
COSTLIEST = 48
WIDEST_VECTOR = 16
WIDE_PRODUCT = 256
LONG_PRODUCT = 2_000_000_000
"""From so many columns and flops on, asynchronous copies of the left operand are worth a kernel for its arithmetic."""

_FINAL = "final"
"""The token of a member that nothing may follow."""
_SIMPLE = ("add", "sub", "mul", "neg", "max", "min", "where", "cast", "not", "and", "or", "equal", "less", "less_equal")


@dataclass(eq=False)
class Group:
    """The nodes of one kernel, of one loop or branch, or of one step on the host.

    `refusal` is why the group runs on the host, if it does. `inputs` include constants.
    """

    anchor: Tensor
    refusal: str | None = None
    members: dict[Tensor, object] = field(default_factory=dict)
    """Each with a token for the order of its elements: equal tokens and shapes mean equal positions."""
    inlined: dict[Tensor, None] = field(default_factory=dict)
    inputs: dict[Tensor, None] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    """The members that get memory of their own."""
    routes: list[Route] = field(default_factory=list)
    """By which members are stored into other tensors."""
    homes: dict[Tensor, Route] = field(default_factory=dict)
    """For each input that has no memory of its own, how it got to where it lies."""
    absorbed: tuple[Layer, ...] = ()
    """The layers that its routes stand for."""

    @property
    def stores(self) -> list[Route]:
        """All that it writes, in the order of the kernel's arguments."""
        return [*(Route(each, (), each) for each in self.outputs), *self.routes]

    @property
    def is_control(self) -> bool:
        """Whether it is a loop or a branch, with its results as members."""
        return OPERATORS[self.anchor.op].kind is Kind.CONTROL

    @property
    def is_kernel(self) -> bool:
        return not self.refusal and not self.is_control

    @property
    def stores_elements(self) -> bool:
        """A scatter builds its result in memory, so there is no moment at which an element is known to be final."""
        return self.is_kernel and self.anchor.op not in ("scatter", "put")

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The anchor's first."""
        own = (layer for node in (*self.members, *self.inlined) for layer in node.layers)
        return tuple(dict.fromkeys((*own, *self.absorbed)))


def stored(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one shares."""
    while tensor.op == "reshape":
        tensor = tensor.inputs[0]
    return tensor


def is_stack(node: Tensor) -> bool:
    """Whether it is a concatenation whose kernel is the same whatever its parts are made of: all come from memory."""
    return node.op == "concat" and len(node.inputs) >= STACKED_PARTS


def _reads_joined_vectors(node: Tensor, source: Tensor) -> bool:
    """Whether it is a dense convolution of joined channels, which can be copied a whole vector at a time."""
    if node.op != "conv" or node.attrs["groups"] != 1 or source is not node.inputs[0] or source.op != "concat":
        return False
    parts = [each.shape[-1] for each in source.inputs]
    if source.attrs["axis"] != source.rank - 1 or is_symbolic(parts):
        return False
    return min(parts) >= WIDEST_VECTOR and sum(parts) % WIDEST_VECTOR == 0


def _contraction_limit(node: Tensor) -> int:
    """The cost up to which an operand is computed in its loads."""
    window = node.attrs.get("window") or (node.inputs[1].shape[:-2] if node.op == "conv" else ())
    return 0 if math.prod(window) > 1 else 2 * CHEAP if node.op == "attention" else CHEAP


def _combines(node: Tensor) -> bool:
    return node.op in ("reduce", "conv", "matmul")


def _buffers(inputs: Iterable[Tensor]) -> int:
    """A lone constant is written into the source."""
    return len({each for each in inputs if each.constant is None or each.size > 1})


def fuse(
    graph: Graph,
    refusal: Callable[[Tensor], str | None],
    across_layers: bool,
    target: Target | None = None,
    row_sums: Iterable[Tensor] = (),
) -> list[Group]:
    """The groups, in the order in which they run. Without a target, only what suits every one is fused.

    `row_sums` are the nodes that products work out from their own left operands.
    """
    rows = plan_rows(graph, refusal) if across_layers and target and target.row_product else RowFusion()
    repeated = repeated_nodes(graph, target, refusal) if across_layers and target else set()
    return _Fusion(graph, across_layers, target, repeated.union(row_sums)).run(refusal, rows)


def writes_in_place(target: Target, across_layers: bool) -> bool:
    """Whether kernels store their results straight into concatenations and views of them (`in_place.py`)."""
    return across_layers and not target.cpu


class _Fusion:
    """One pass over a graph that puts each node in a group, or inlines it."""

    def __init__(self, graph: Graph, across_layers: bool, target: Target | None, repeated: set[Tensor]) -> None:
        self.graph, self.across_layers, self.target = graph, across_layers, target
        self.copies_windows = bool(target and target.cpu)
        """Whether a convolution copies its operand before it multiplies, whatever that is."""
        self.joins_in_place = bool(target and writes_in_place(target, across_layers))
        self.in_place: set[Tensor] = set()
        """The concatenations that their parts' kernels are to write. Nothing joins their groups, which will go."""
        self.consumers = graph.consumers()
        self.results = {stored(tensor) for tensor in graph.outputs.values()}
        self.masks = mask_expressions(graph)
        self.forwarding = forwarding_views(graph)
        self.repeated = repeated
        """The nodes that are inlined whatever they cost."""
        self.owner: dict[Tensor, Group] = {}
        self.turn: dict[Group, int] = {}
        self.clock = 0
        self.awaited: set[Group] = set()
        self.cost: dict[Tensor, int] = {}
        """Of the inlined nodes."""

    def run(self, refusal: Callable[[Tensor], str | None], rows: RowFusion) -> list[Group]:
        for node in self.graph.nodes:
            if not node.inputs:
                continue
            kind = OPERATORS[node.op].kind
            if node in rows.norms or node in self.repeated:
                self.cost[node] = 0
            elif node in rows.partners:
                self._add(self.owner[rows.partners[node]], node, (), [], [node.inputs[1]])
            elif node.op == "reshape":
                self._join(node)
                self.cost[node] = 0
            elif node.op == "result":
                self._add(self.owner[node.inputs[0]], node, (), [], [])
            elif (reason := None if kind is Kind.CONTROL else refusal(node)) or kind is Kind.CONTROL:
                for source in node.inputs:
                    self._store(source)
                self._start(node, reason)
            elif node.op == "concat" and self.joins_in_place and self._prepare_parts(node):
                self.in_place.add(node)
                self._start(node)
            elif not self._join(node):
                self._prepare_operands(node, kind)
                if kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) and self._may_be_inlined(node):
                    self.cost[node] = self._cost_of(node)
                else:
                    self._start(node)
        groups = sorted(self.turn, key=self.turn.__getitem__)
        wanted = self.results.union(*(group.inputs for group in groups))
        for group in groups:
            group.outputs = [member for member in group.members if member in wanted]
        return [group for group in groups if group.outputs]

    def _prepare_parts(self, node: Tensor) -> bool:
        """Whether kernels can write all the parts in place. One part may get a kernel, if the whole would need one."""
        if len(node.inputs) > MOST_PARTS or node.dtype.itemsize > 4 or node in self.masks or node in self.forwarding:
            return False
        loose = [each for each in node.inputs if not self._comes_from_kernels(each)]
        if len(loose) == 1 and stored(loose[0]) in self.cost:
            products = [each for each in self.consumers[node] if each.op in ("conv", "matmul")]
            if any(self._cost_of(node) > _contraction_limit(each) for each in products):
                self._store(loose.pop())
        return not loose

    def _comes_from_kernels(self, part: Tensor) -> bool:
        routes = routes_to(part, self.cost)
        return routes is not None and all(
            each.keeps_vectors and each.source in self.owner and self.owner[each.source].stores_elements
            for each in routes
        )

    def _total_cost(self, tensor: Tensor) -> int:
        return self.cost.get(stored(tensor), 0)

    def _cost_of(self, node: Tensor) -> int:
        operands = sum(map(self._total_cost, node.inputs))
        if node.op == "resample":
            return node.inputs[1].shape[1] * (operands + 2)
        own = (
            len(node.inputs)
            if node.op == "concat"
            else 1
            if node.op in (*VIEWS, *_SIMPLE, "iota", "dims")
            else CHEAP + 1
        )
        return own + operands

    def _may_be_inlined(self, node: Tensor) -> bool:
        readers = self.consumers[node]
        while len(readers) == 1 and readers[0].op == "reshape":
            readers = self.consumers[readers[0]]
        if node in self.results or is_stack(node):
            return False
        if node in self.masks:
            return True
        if not self.across_layers and node.op != "transpose" and any(each.layers != node.layers for each in readers):
            return False
        # A norm reads its input twice, but from one kernel.
        normalised = len(readers) == 2 and any(each.op == "reduce" for each in readers)
        limit = COSTLIEST if len(readers) == 1 else 6 * CHEAP if normalised else CHEAP
        return self._cost_of(node) <= limit or self._is_view(node)

    def _is_view(self, tensor: Tensor) -> bool:
        """Whether it only re-indexes something in memory."""
        for _ in range(COSTLIEST):
            if tensor.op not in VIEWS:
                return False
            tensor = tensor.inputs[0]
            if tensor not in self.cost:
                return True
        return False

    def _prepare_operands(self, node: Tensor, kind: Kind) -> None:
        """Stores the inlined operands that the node would compute too many times, or that read too many buffers."""
        costly = sum(map(self._total_cost, node.inputs)) > MOST_BUFFERS // 4
        if is_stack(node) or (costly and _buffers(self._reads(node.inputs)[1]) >= MOST_BUFFERS):
            for source in node.inputs:
                self._store(source)
        for source in node.inputs:
            if not self._total_cost(source) or self._is_view(source):
                continue
            if stored(source) in self.masks and (node in self.masks or node.op == "attention"):
                continue
            if node in self.masks:
                limit = CHEAP
            elif {node, source} & self.forwarding or (node.op == "attention" and source is node.inputs[0]):
                limit = 2 * COSTLIEST  # Each query, key and value is read once.
            elif self.copies_windows and _reads_joined_vectors(node, source):
                limit = CHEAP
            elif self.copies_windows and node.op == "conv" and node.dtype.kind == "i" and not is_window(node):
                limit = max(_contraction_limit(node), 2)  # Bytes change their zero point as they are copied.
            elif kind is Kind.CONTRACTION:
                limit = 0 if source is node.inputs[0] and self._wants_plain_operand(node) else _contraction_limit(node)
            elif node.op == "put":
                limit = COSTLIEST
            elif node.op == "resample":
                limit = 0 if self.target and self.target.cpu and resamples_innermost(source) else CHEAP
            elif kind is Kind.LINE or self._repeats(node, source):
                limit = 2 * CHEAP
            else:
                limit = COSTLIEST if node.op == "reduce" else 2 * COSTLIEST // len(node.inputs)
            if self._total_cost(source) > limit:
                self._store(source)

    def _repeats(self, node: Tensor, source: Tensor) -> bool:
        """Whether it reads the source's elements several times. A CPU reads what is padded lane by lane."""
        only_surrounds = node.op == "concat" or (node.op == "pad" and self.target and self.target.async_copies)
        return typical(source.size) < typical(node.size) and not only_surrounds

    def _wants_plain_operand(self, node: Tensor) -> bool:
        if not (self.target and self.target.async_copies and node.op in ("conv", "matmul") and node.dtype == "float32"):
            return False
        return typical(node.shape[-1]) >= WIDE_PRODUCT and typical(flops(node)) >= LONG_PRODUCT

    def _store(self, tensor: Tensor) -> None:
        if stored(tensor) in self.cost:
            del self.cost[stored(tensor)]
            self._start(stored(tensor))

    def _start(self, anchor: Tensor, refusal: str | None = None) -> None:
        group = Group(anchor, refusal)
        self._move_last(group)
        self._add(group, anchor, (), *self._reads(anchor.inputs))

    def _move_last(self, group: Group) -> None:
        self.clock += 1
        self.turn[group] = self.clock

    def _add(self, group: Group, node: Tensor, order: object, inlined: list[Tensor], inputs: list[Tensor]) -> None:
        group.members[node] = order
        group.inlined.update(dict.fromkeys(inlined))
        group.inputs.update(dict.fromkeys(inputs))
        self.owner[node] = group
        self.awaited.update(self.owner[each] for each in inputs if each in self.owner)

    def _reads(self, operands: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The inlined nodes behind the operands, and the tensors in memory behind those."""
        seen: dict[Tensor, None] = {}
        stack = list(operands)[::-1]
        while stack:
            tensor = stack.pop()
            if tensor not in seen:
                seen[tensor] = None
                stack += tensor.inputs[::-1] if tensor in self.cost else ()
        return [each for each in seen if each in self.cost], [each for each in seen if each not in self.cost]

    def _join(self, node: Tensor) -> bool:
        groups = {self.owner[source] for source in node.inputs if source in self.owner}
        for group in sorted(groups, key=self.turn.__getitem__, reverse=True):
            order = self._order_in(group, node)
            if order is None or not self._has_room(group, node):
                continue
            inlined, inputs = self._reads(source for source in node.inputs if source not in group.members)
            needed = {self.owner[each] for each in inputs if each in self.owner}
            if group in needed or self._is_crowded(group, inputs) or any(map(group.members.__contains__, inlined)):
                continue
            if any(self.turn[each] > self.turn[group] for each in needed):
                if group in self.awaited:
                    continue
                self._move_last(group)
            self._add(group, node, order, inlined, inputs)
            return True
        return False

    def _is_crowded(self, group: Group, more_inputs: list[Tensor]) -> bool:
        inputs = [*group.inputs, *more_inputs]
        if len(inputs) + len(group.members) < MOST_BUFFERS:
            return False
        wanted = [each in self.results or not group.members.keys() >= {*self.consumers[each]} for each in group.members]
        return _buffers(inputs) + sum(wanted) >= MOST_BUFFERS

    def _has_room(self, group: Group, node: Tensor) -> bool:
        if not group.stores_elements or group.anchor in self.in_place or len(group.members) >= MOST_MEMBERS:
            return False
        if self.across_layers or node.op in ("reshape", "transpose") or node.layers == group.anchor.layers:
            return True
        is_bias_or_activation = all(each in group.members or each.constant is not None for each in node.inputs)
        return is_bias_or_activation and node.op != "reduce" and group.anchor.op in ("conv", "matmul")

    def _order_in(self, group: Group, node: Tensor) -> object:
        """The node's token in the group, or None if its elements are not at hand where the group's are."""
        inside = [source for source in node.inputs if source in group.members]
        orders = {group.members[source] for source in inside}
        if len(orders) > 1:
            return None
        (order,), anchor = orders, group.anchor
        if order == _FINAL:
            return None
        if node.op == "reshape":
            return order
        if node.op == "transpose":
            filled = [axis for axis in node.attrs["order"] if inside[0].shape[axis] != 1]
            keeps_vectors = not filled or filled[-1] == max(filled)
            worthwhile = node in self.results or (keeps_vectors and len(self.consumers[inside[0]]) == 1)
            return (order, inside[0].shape, node.attrs["order"]) if worthwhile else None
        if order == () and self._joins_window(group, node, inside):
            return _FINAL if node.op == "reduce" else node
        whole = anchor.inputs[0].shape if anchor.op == "reduce" and order == () else None
        if node.op == "reduce":
            return order if inside[0].shape == whole and node.attrs["axes"] == anchor.attrs["axes"] else None
        if OPERATORS[node.op].kind is not Kind.ELEMENTWISE:
            return None
        shapes = (node.shape, anchor.shape) if node.shape == whole else (node.shape,)
        return order if all(source.shape in shapes for source in inside) else None

    def _joins_window(self, group: Group, node: Tensor, inside: list[Tensor]) -> bool:
        """A window takes one product, or one reduction of its lines."""
        if not (self.across_layers and self.target and _combines(node) and is_window(group.anchor)):
            return False
        if node.op == "matmul" and not self.repeated.isdisjoint(self.consumers[inside[0]]):  # It has a norm's sums.
            return False
        is_first = not any(_combines(each) and each is not group.anchor for each in group.members)
        at_hand = all(each.shape == group.anchor.shape for each in inside)
        return is_first and at_hand and joins_window(node, group.anchor, self.target)
