"""Kernels that store straight into concatenations, upsampled tensors and crops, in the GPUs' families."""

import numpy as np
import onnx
import pytest
from c_export.programs import Export
from core.harness import TARGETS, Configuration, GraphBuilder, assert_matches, compiler_for, matrix
from core.onnx_builder import OnnxBuilder, oracle
from core.test_persistent_plans import HOPPER, compiled

from clinfer import Session
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.diagnosis.trace import RunTrace
from clinfer.graph import compose, windows
from clinfer.kernels import moves

ON_GPUS = [
    Configuration("mobile"),
    Configuration("desktop", "fused", "fp16"),
    Configuration("nvidia", "fused", "fp16"),
]


def conv(b, x, filters, size=1):
    weights = b.weights(size, size, x.shape[-1], filters)
    return compose.relu(b, b.conv(x, weights, (1, 1), (1, 1), [(size // 2, size // 2)] * 2))


def transposed(b, x, filters):
    extents = [2 * each for each in x.shape[1:3]]
    y = windows.conv_transpose(b, x, b.weights(4, 4, x.shape[-1], filters), (2, 2), (1, 1), (1, 1), extents)
    y = b.add(y, b.weights(filters))
    return b.mul(y, b.apply("sigmoid", y))


def halves(b, x):
    parts = compose.pieces(b, conv(b, x, 16), -1, [8, 8])
    return conv(b, b.concat([*parts, b.add(parts[1], conv(b, parts[1], 8, 3))], -1), 8)


def skipped(b, x):
    skip = conv(b, x, 8)
    small = b.pool(skip, "max", (2, 2), (2, 2), (1, 1), [(0, 0)] * 2)
    nearest = compose.repeat(b, compose.repeat(b, small, 2, 1), 2, 2)
    return conv(b, b.concat([transposed(b, small, 8), skip, nearest], -1), 8, 3)


def dense(b, x, layers=20):
    parts = [conv(b, x, 16)]
    for _ in range(layers):
        joined = b.concat(parts, -1)
        parts.append(conv(b, compose.relu(b, b.mul(joined, b.weights(joined.shape[-1]))), 8))
    return conv(b, b.concat(parts, -1), 8)


def uneven(b, x):
    """The crop cuts through vectors, and a part that has another reader starts inside one."""
    first = conv(b, x, 5)
    picture = b.slice(transposed(b, first, 1), [slice(None), *(slice(1, 1 + each) for each in x.shape[1:3])])
    return b.concat([picture, first, b.slice_axis(conv(b, first, 8), -1, 2, 5)], -1)


def groups_of(block, target=HOPPER):
    b = GraphBuilder()
    return compiler_for(target).partition(b.graph(block(b, b.floats(1, 6, 8, 8)))).groups


@pytest.mark.parametrize(("block", "kernels", "stores"), [(halves, 3, 3), (skipped, 4, 5), (dense, 22, 23)])
def test_nothing_is_copied(block, kernels, stores):
    groups = groups_of(block)
    assert [each.anchor.op in ("conv", "pool") for each in groups] == [True] * kernels
    assert sum(len(each.stores) for each in groups) == stores
    assert "concat" not in {node.op for each in groups for node in each.inlined}
    assert "concat" in {layer.operator for each in groups for layer in each.layers}
    assert not any(each.routes for each in groups_of(block, TARGETS[0]))


def test_a_cropped_result_needs_no_kernel():
    (group,) = groups_of(lambda b, x: b.transpose(transposed(b, x, 3), (0, 3, 1, 2)))
    assert not group.outputs


def test_a_kernel_keeps_to_few_stores():
    def doubling(b, x):
        x = conv(b, x, 1)
        for _ in range(12):
            x = b.concat([x, x], -1)
        return x

    groups = groups_of(doubling)
    assert len(groups) <= 4 and max(len(each.stores) for each in groups) <= 16


def check_changing_shapes(fixture, case):
    free = FreeCase(lambda n: lambda b: case(b, b.floats(n(), 2 * n(), 6, 8)), fixture.half)
    (compilation,) = fixture.check_shapes(free, [(2, 2), (3, 5), (1, 9)])
    assert "concat" not in {each.anchor.op for each in compilation.partition.groups}


@matrix({"skipped": skipped}, ON_GPUS, quick=1, slow=1)
def test_parts_that_fill_vectors(fixture, case):
    check_changing_shapes(fixture, case)


@matrix({"uneven": uneven, "halves": halves}, ON_GPUS, quick=0, slow=2)
def test_other_parts(fixture, case):
    check_changing_shapes(fixture, case)


def test_branches_of_a_chain_do_not_wait_for_each_other():
    def build(b):
        x = conv(b, b.floats(1, 4, 4, 8), 8)
        return conv(b, b.concat([conv(b, x, 8, size) for size in (1, 3, 5)], -1), 8)

    (chain,) = compiled(build).commands
    assert [row.waits for row in chain.rows] == [False, True, False, False, True]
    (chain,) = compiled(lambda b: dense(b, b.floats(1, 4, 4, 8), 3)).commands
    assert all(row.waits for row in chain.rows[1:])


def joined_model():
    """The second product reads one part of the concatenation and writes the other."""
    m = OnnxBuilder()
    first = m.node("MatMul", m.floats(5, 8), m.normal(8, 8), name="first")
    second = m.node("MatMul", first, m.normal(8, 8), name="second")
    return m.model(m.node("MatMul", m.node("Concat", first, second, axis=1), m.normal(16, 4), name="y")), m.feeds


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_a_comparison_sees_each_part(context, monkeypatch, faulty):
    def spoilt(scope, memory, steps, shape, position, value):
        wrong = value._replace(text=f"-{value}") if any(steps[0].numbers) else value
        moves.store_moved(scope, memory, steps, shape, position, wrong)

    if faulty:
        monkeypatch.setattr("clinfer.kernels.scope.store_moved", spoilt)
    model, feeds = joined_model()
    with Session(model, context, family="desktop", reuse_tensors=False) as session:
        rows = RunTrace(session, feeds).stored
    wrong = [(each.layers[0].name, each.difference.error > 1e-4) for each in rows]
    assert wrong == [("first", False), ("second", faulty), ("y", faulty)]


@pytest.mark.slow
def test_a_part_outlives_the_loop_that_starts_from_its_concatenation(context):
    """The loop overwrites its state, and its body joins two results of its own."""
    m, body = OnnxBuilder(), OnnxBuilder(1)
    given = {"round": np.int64(0), "going": np.True_, "state": body.normal(5, 16)}
    _, going, state = (body.feed(each, name=name) for name, each in given.items())
    left = body.node("MatMul", state, body.normal(16, 8) / 4, name="left")
    both = body.node("Concat", left, body.node("MatMul", left, body.normal(8, 8) / 3, name="right"), axis=1)
    graph = onnx.load_from_string(body.model(body.node("Identity", going), both)).graph
    first, second = (m.node("MatMul", m.floats(5, 8), m.normal(8, 8), name=name) for name in ("first", "second"))
    last = m.node(
        "Loop",
        np.int64(3),
        "",
        m.node("Concat", first, second, axis=1),
        body=onnx.compose.add_prefix_graph(graph, "body_"),
    )
    model = m.model(m.node("Add", m.node("MatMul", last, m.normal(16, 8)), first))
    with Session(model, context, family="desktop") as session:
        assert_matches(session.run(m.feeds), oracle(model)(m.feeds), 1e-4)


@pytest.mark.slow
def test_tuned_saved_and_exported(context, tmp_path):
    (model, feeds), tuning = joined_model(), {"tuning": "rapid", "tuning_file": tmp_path / "tuning.csv"}
    with Session(model, context, family="desktop", tuning_budget=2, **tuning) as session:
        assert_matches(session.run(feeds), oracle(model)(feeds), 1e-4)
        session.save(tmp_path / "model.clinfer")
        with Export(session, tmp_path).start() as program:
            assert_matches(program.run(feeds), oracle(model)(feeds), 1e-4)
    with Session(tmp_path / "model.clinfer", context) as session:
        assert_matches(session.run(feeds), oracle(model)(feeds), 1e-4)
