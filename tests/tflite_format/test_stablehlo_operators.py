"""StableHLO's operators against LiteRT."""

import numpy as np
import pytest
from tflite_format.oracle import Case, assert_same, data, given, litert
from tflite_format.writer import ModelWriter, options

X = np.random.default_rng(0).standard_normal((3, 5, 4)).astype(np.float32)


def gather(indices, offsets, collapsed, indexed, vector_axis, sizes, shape):
    settings = options(
        "StablehloGather",
        offsetDims=offsets,
        collapsedSliceDims=collapsed,
        startIndexMap=indexed,
        indexVectorDim=vector_axis,
        sliceSizes=sizes,
    )
    return Case("STABLEHLO_GATHER", [data(3, 5, 4), given(indices, np.int64)], settings, shape=shape)


@pytest.mark.parametrize(
    "case",
    [
        *(Case(f"STABLEHLO_{name}", [data(3, 4), data(3, 4)]) for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")),
        gather([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [9, 2]]], [2, 3], [0], [1, 0], 2, [1, 2, 3], (2, 3, 2, 3)),
        gather([[4, 0, 2]], [0, 2], [1], [1], 0, [3, 1, 4], (3, 3, 4)),
    ],
    ids=str,
)
def test_matches_litert(case, run):
    case.check(run)


def combining(operator, name, feeds, settings):
    """Subgraph 1 combines an old value and a new one with `operator`, or takes the new one."""
    model = ModelWriter()
    body, graph = model.subgraph(), model.main
    old, new = body.input("old", ()), body.input("new", ())
    body.output(body.apply(f"STABLEHLO_{operator}", [old, new]) if operator else new)
    operands = [graph.input(key, array.shape, array.dtype.type) for key, array in feeds.items()]
    graph.output(graph.apply(name, operands, settings))
    return model.bytes()


@pytest.mark.parametrize("operator", [None, "ADD", "MAXIMUM"])
def test_scatter(run, operator):
    feeds = {"x": X, "indices": np.array([[1, 0], [2, 1], [0, 9], [0, 3]], np.int64)}
    feeds["updates"] = np.random.default_rng(1).standard_normal((4, 2, 3)).astype(np.float32)
    settings = options(
        "StablehloScatter",
        updateWindowDims=[1, 2],
        insertedWindowDims=[0],
        scatterDimsToOperandDims=[0, 1],
        indexVectorDim=1,
        updateComputationSubgraphIndex=1,
    )
    model = combining(operator, "STABLEHLO_SCATTER", feeds, settings)
    assert_same(run(model, feeds), litert(model, feeds))


@pytest.mark.parametrize("operator", ["ADD", "MAXIMUM"])
def test_reduce_window(run, operator):
    feeds = {"x": X, "start": np.array([0.25], np.float32)}
    settings = options(
        "StablehloReduceWindow",
        windowDimensions=[1, 3, 2],
        windowStrides=[1, 2, 1],
        baseDilations=[1, 2, 1],
        windowDilations=[1, 1, 2],
        padding=[0, 0, 1, 2, 1, 0],
        bodySubgraphIndex=1,
    )
    model = combining(operator, "STABLEHLO_REDUCE_WINDOW", feeds, settings)
    assert_same(run(model, feeds), litert(model, feeds))
