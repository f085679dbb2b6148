"""The operands of attention, by head, query, key and feature."""

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, Position, unflatten, variable
from clinfer.kernels.scope import Scope
from clinfer.kernels.values import Value, literal
from clinfer.kernels.varying import product, typical


class Heads:
    """Kernels name the head `head`. `depth` is the features of a query or key, and `width` those of a value."""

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

    def _read(self, scope: Scope, operand: int, row: Index, column: Index) -> Value:
        return scope.read_broadcast(self._step.inputs[operand], (*self._head, row, column))
