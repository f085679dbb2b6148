"""The operands of attention, by head, query, key and feature."""

from collections.abc import Callable

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, Position, unflatten, variable, vector
from clinfer.kernels.loops import unrolled
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size, product, typical, widest
from clinfer.kernels.values import BYTES, Memory, Value, literal
from clinfer.kernels.writer import KernelWriter

Reader = Callable[[Scope, Index, Index], Value]


class Heads:
    """The extents and operands of one attention.

    Kernels name the head `head`. `depth` is the features of a query or key, and `width` those of a value.
    """

    def __init__(self, computation: Computation) -> None:
        self._step = step = computation.main
        query, key, _, bias = computation.operands
        self.count, self.queries, self.keys = product(step.shape[:-2]), step.shape[-2], key.shape[-1]
        self.depth, self.width = typical(query.shape[-1]), typical(step.shape[-1])
        self.scale, self.guarded = literal(step.attr("scale"), "float"), step.attr("guarded")
        self.bias_by_query = bias.shape[-2] != 1
        self._head = unflatten(variable("head", self.count), step.shape[:-2])

    def query(self, scope: Scope, query: Index, feature: Index) -> Value:
        """With the scale already applied."""
        return scope.named(scope.apply("mul", self._read(scope, 0, query, feature), self.scale))

    def key(self, scope: Scope, key: Index, feature: Index) -> Value:
        return self._read(scope, 1, feature, key)

    def value(self, scope: Scope, key: Index, feature: Index) -> Value:
        return self._read(scope, 2, key, feature)

    def bias(self, scope: Scope, query: Index, key: Index) -> Value:
        return self._read(scope, 3, query, key)

    def result(self, query: Index, feature: Index) -> Position:
        return (*self._head, query, feature)

    def normalised(self, weighted: str, total: str, vector: str) -> str:
        quotient = f"{weighted} / {total}"
        return f"{total} > 0.0f ? {quotient} : ({vector})(0.0f)" if self.guarded else quotient

    def copy(
        self,
        kernel: KernelWriter,
        items: int,
        tile: Memory,
        stride: int,
        count: int,
        first: Index,
        extent: Size,
        features: int,
        read: Reader,
    ) -> str:
        """A work-group fills `count` rows of a tile, with zeros past the end of either axis."""
        scope, padded = kernel.scope(widest(features, 16 // BYTES[tile.stored])), features + -features % 4
        vectors = count * padded // scope.lanes
        turns = -(-vectors // items)
        at = variable("turn", turns) * items * scope.lanes + vector("item", items, scope.lanes)
        row, feature = at.divide(padded)
        row_tests, safe_row = scope.checked(first + row, extent)
        tests, safe_feature = scope.checked(feature, features)
        value = scope.either(row_tests + tests, read(scope, safe_row, safe_feature), literal(0, "float"))
        scope.store(tile, row * stride + feature, value)
        return f"{unrolled('turn', turns)} if ({row} < {count}) {{\n{scope}\n}}"

    def _read(self, scope: Scope, operand: int, row: Index, column: Index) -> Value:
        return scope.read_broadcast(self._step.inputs[operand], (*self._head, row, column))
