"""Kernels joined into one launch, and the limits of compiled kernels."""

import numpy as np
import pytest
from clinfer.runtime.engine import Engine
from clinfer.runtime.plan import DevicePlan
from core.harness import Configuration, Fixture, GraphBuilder, assert_close

from clinfer.diagnosis.series import network
from clinfer.errors import InputError
from clinfer.formats.model import Model, Stage
from clinfer.graph import evaluate
from clinfer.kernels.chains import STALLED, Resident
from clinfer.opencl import Kernel, Queue
from clinfer.runtime.recording import Recorder


@pytest.fixture
def fixture(context):
    fixture = Fixture(context, Configuration("nvidia" if context.device.compute_capability else None))
    if fixture.compiler.chain is None and fixture.compiler.crew is None:
        pytest.skip("this GPU has no chains")
    return fixture


@pytest.fixture
def launched(monkeypatch):
    names, run = [], Queue.run

    def watched(queue, launches, *arguments):
        names.extend(launch.kernel.name for launch in launches)
        run(queue, launches, *arguments)

    monkeypatch.setattr(Queue, "run", watched)
    return names


def test_a_chain_is_one_launch_and_repeats_exactly(fixture):
    builder = GraphBuilder()
    graph = builder.graph(network(builder))
    first, plan = fixture.run(graph, builder.feeds)
    assert plan.launch_count == 1
    assert len(plan.scheduled) > 8
    assert_close(first["y0"], evaluate(graph, builder.feeds)["y0"], 1e-4)
    for _ in range(200):
        np.testing.assert_array_equal(plan.run(builder.feeds, Recorder())["y0"], first["y0"])


def test_a_chain_reports_an_index_out_of_range(fixture):
    builder = GraphBuilder()
    with pytest.raises(InputError, match="an axis of 50"):
        fixture.run(builder.graph(network(builder, [50] * 12)), builder.feeds)


@pytest.mark.gpu
def test_a_stalled_chain_gives_way_to_single_launches(context_on, launched, monkeypatch, caplog):
    context = context_on("gpu")
    if not context.device.compute_capability:
        pytest.skip("this GPU has no chains")
    # More work-groups than can be resident, as if another program held part of the GPU.
    monkeypatch.setattr(Resident, "groups", 5 * context.device.compute_units)
    fixture = Fixture(context, Configuration("nvidia"))
    launched.clear()  # Of the quirks' checks.
    fixture.check(network, 1e-4)
    assert launched[0] == "run_chain"
    assert len(launched) > 8
    assert "launching kernels singly" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, STALLED])
def test_a_fault_code_leaves_an_earlier_one(context, earlier):
    fixture, builder = Fixture(context, Configuration(None, "layered")), GraphBuilder()
    graph = builder.graph(network(builder, [50] * 12))
    blueprint = fixture.compiler.draw_up(graph)
    plan, code = DevicePlan(blueprint, fixture.compiler), np.array([earlier], np.int32)
    context.queue.write(fixture.compiler.fault, code)
    seen, end = [], fixture.compiler.transfers.end

    def watched(queue):
        end(queue)
        queue.read(fixture.compiler.fault, code)
        seen.append(int(code[0]))

    fixture.compiler.transfers.end = watched
    with pytest.raises(InputError, match="an axis of 50"):
        plan.run(builder.feeds, Recorder())
    # After a stall the run is repeated, and only then is the index to blame.
    assert seen[:-1] == [STALLED] * bool(earlier) and seen[-1] > 0


def test_schedules_shrink_to_a_compiled_kernels_limit(context_on, monkeypatch):
    builder = GraphBuilder()
    graph = builder.graph(builder.apply("tanh", builder.floats(1000)))

    class Whole:
        needs = ("x0",)

        def trace(self, values):
            return Stage(graph)

    monkeypatch.setattr(Kernel, "max_group_size", 32)
    part, values = Whole(), dict(builder.feeds)
    engine = Engine(Model("test", (), (), part, ()), Fixture(context_on("cpu"), Configuration("desktop")).compiler)
    engine.run(part, values, Recorder())
    assert_close(values["y0"], np.tanh(builder.feeds["x0"]), 1e-5)
    assert [each.code.group_size[0] for each in engine.planned(part, values)[1].scheduled.values()] == [32]
