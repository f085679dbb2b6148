"""Ensembles of decision trees. All rows go down all trees together, a level at a time."""

import graphlib
from typing import Any

import numpy as np

from clinfer.errors import ModelError
from clinfer.formats.onnx.classical.scores import Predictor, Preparer, labels_of, numbers, transformed
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Array
from clinfer.graph.limits import MAX_PARAMETER, within
from clinfer.graph.operators.base import require

_MODES = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
    "LEAF": (False, False, False, False),
}
"""Whether the test holds for a feature below its threshold, at it, above it, and for NaN."""
_AGGREGATES = {"SUM": np.add, "AVERAGE": np.add, "MIN": np.fmin, "MAX": np.fmax}


class _Forest:
    """The trees of an ensemble, as arrays.

    Nodes are numbered by their places in the attributes. A leaf's votes are under `prefix`.
    """

    def __init__(self, node: Node, prefix: str) -> None:
        trees, modes = node["nodes_treeids"], node["nodes_modes"]
        places = {name: place for place, name in enumerate(zip(trees, node["nodes_nodeids"], strict=True))}
        sides = zip(trees, modes, node["nodes_falsenodeids"], node["nodes_truenodeids"], strict=True)
        children = {
            place: (place, place) if mode == "LEAF" else (places[tree, no], places[tree, yes])
            for place, (tree, mode, no, yes) in enumerate(sides)
        }
        self.is_branch = np.array(modes) != "LEAF"
        try:
            graphlib.TopologicalSorter({at: pair for at, pair in children.items() if self.is_branch[at]}).prepare()
        except graphlib.CycleError:
            raise ModelError("one of its trees has a cycle") from None
        self.children = np.array([*children.values()])
        self.roots = np.unique(trees, return_index=True)[1]
        self.features, self.thresholds = np.array(node["nodes_featureids"]), numbers(node, "nodes_values")
        self.outcomes = np.array([_MODES[mode] for mode in modes], np.intp)
        self.outcomes[np.flatnonzero(node.get("nodes_missing_value_tracks_true", ())), 3] = True

        voters = [places[name] for name in zip(node[f"{prefix}_treeids"], node[f"{prefix}_nodeids"], strict=True)]
        order = np.argsort(voters, kind="stable")
        self.targets, self.weights = np.array(node[f"{prefix}_ids"])[order], numbers(node, f"{prefix}_weights")[order]
        self.vote_counts = np.bincount(voters, minlength=len(modes))
        self.vote_ends = np.cumsum(self.vote_counts)

    def _leaves(self, x: Array) -> Array:
        """[rows × trees]"""
        reached = np.tile(self.roots, len(x))
        moving = np.arange(reached.size)
        while (moving := moving[self.is_branch[reached[moving]]]).size:
            at = reached[moving]
            values, thresholds = x[moving // len(self.roots), self.features[at]], self.thresholds[at]
            relation = np.select([values < thresholds, values == thresholds, values > thresholds], [0, 1, 2], 3)
            reached[moving] = self.children[at, self.outcomes[at, relation]]
        return reached

    def scores(self, x: Array, count: int, aggregate: np.ufunc = np.add) -> Array:
        x = np.atleast_2d(x)
        leaves = self._leaves(x)
        counts = self.vote_counts[leaves]
        votes = np.arange(counts.sum()) + np.repeat(self.vote_ends[leaves] - np.cumsum(counts), counts)
        rows = np.repeat(np.arange(leaves.size) // len(self.roots), counts)
        scores = np.full((len(x), count), 0.0 if aggregate is np.add else np.nan)
        aggregate.at(scores, (rows, self.targets[votes]), self.weights[votes])
        return np.where(np.isnan(scores), 0, scores)


def _regressor(node: Node) -> Predictor:
    forest, base, count = _Forest(node, "target"), numbers(node, "base_values"), node["n_targets"]
    within(count, MAX_PARAMETER, "its targets")
    aggregate = node.choice("aggregate_function", "SUM", _AGGREGATES)
    divisor = len(forest.roots) if node.get("aggregate_function") == "AVERAGE" else 1
    return lambda x: [transformed(node, forest.scores(x, count, aggregate) / divisor + (base if base.size else 0))]


def _classifier(node: Node) -> Predictor:
    forest, base, labels = _Forest(node, "class"), numbers(node, "base_values"), labels_of(node)
    require(base.size <= len(labels), "it has {} base values for {} classes", base.size, len(labels))
    one_score = len(labels) == 2 and len(np.unique(forest.targets)) == 1
    is_probability = (forest.weights >= 0).all() and node.get("post_transform", "NONE") in ("NONE", "PROBIT")

    def classify(x: Array) -> list[Any]:
        scores = forest.scores(x, len(labels))
        if one_score:  # It is the second class's, whichever the leaves name.
            second = scores.sum(1) + base[-1:].sum()
            scores = np.stack([1 - second if is_probability else -second, second], 1)
        elif base.size:
            scores += base
        return [labels[scores.argmax(1)], transformed(node, scores)]

    return classify


OPERATORS: dict[str, Preparer] = {"TreeEnsembleRegressor": _regressor, "TreeEnsembleClassifier": _classifier}
