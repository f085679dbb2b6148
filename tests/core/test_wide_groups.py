"""Narrow groups of a convolution are merged for matrix instructions."""

import pytest
from core.harness import TARGETS, GraphBuilder, assert_close, compiler_for
from core.test_persistent_plans import HOPPER

from clinfer.compiler.partition import lowered
from clinfer.compiler.passes import groups as widening
from clinfer.diagnosis.cases import conv
from clinfer.graph import evaluate


def channels_in_a_group(groups, channels, filters, target=HOPPER, half=True):
    b = GraphBuilder()
    graph = b.graph(conv((1, 4, 5, groups * channels), (3, 3), groups * filters, groups=groups)(b))
    wide = lowered(graph, compiler_for(target, half).options, target)
    assert_close(evaluate(wide, b.feeds)["y0"], evaluate(graph, b.feeds)["y0"], 1e-5)
    return next(node.inputs[1].shape[-2] for node in wide.nodes if node.op == "conv")


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "wanted"),
    [(32, 4, 4, 32), (6, 8, 8, 16), (4, 24, 24, 48), (8, 4, 8, 16), (4, 32, 32, 32), (7, 8, 8, 8), (32, 1, 1, 1)],
)
def test_groups_become_multiples_of_sixteen(monkeypatch, groups, channels, filters, wanted):
    monkeypatch.setattr(widening, "MATRIX_GROUP", 32)
    assert channels_in_a_group(groups, channels, filters) == wanted


def test_groups_stay_without_matrix_instructions():
    assert channels_in_a_group(32, 4, 4, half=False) == channels_in_a_group(32, 4, 4, TARGETS[1]) == 4
