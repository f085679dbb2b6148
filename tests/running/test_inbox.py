"""On a discrete GPU, small inputs and the table of sizes go up in one command."""

import numpy as np
import pytest
from onnx import parser

from clinfer import Session
from clinfer.opencl import DeviceArray, Queue
from clinfer.session import internals

MIXED = parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    mixed (float[n, 4] x, int64[n] picks, float[m, 4] table, uint8[3] bytes) => (float[n, 4] y, uint8[3] same) {
        rows = Gather(table, picks)
        product = Mul(rows, x)
        y = Softmax<axis = 0>(product)
        same = Identity(bytes)
    }""").SerializeToString()


def feeds_for(random, n, m):
    x, table = (random.standard_normal((rows, 4), np.float32) for rows in (n, m))
    return {"x": x, "picks": random.integers(0, m, n), "table": table, "bytes": random.integers(0, 256, 3, np.uint8)}


def check(outputs, feeds):
    powers = np.exp(feeds["table"][feeds["picks"]] * feeds["x"].astype(float))
    np.testing.assert_allclose(outputs["y"], powers / powers.sum(0), rtol=1e-4, atol=1e-9)
    np.testing.assert_array_equal(outputs["same"], feeds["bytes"])


def test_inputs_enter_and_leave_it_as_they_grow(open_session):
    random = np.random.default_rng(0)
    sizes = [(5, 3), (7, 900), (3, 2), (60, 5000), (1, 1), (3000, 2), (6, 4), (60, 7), (9000, 9000), (2, 3)]
    with open_session(MIXED) as session:
        items = [feeds_for(random, *each) for each in sizes * 2]
        for turn, feeds in enumerate(items):
            name = list(feeds)[turn % 4]
            on_device = DeviceArray(session.context.upload(feeds[name]), feeds[name].shape, feeds[name].dtype)
            check(session.run(feeds), feeds)
            check(session.run(feeds | {name: on_device}), feeds)
        assert session.profile(items[0]).kernels
        for outputs, feeds in zip(session.stream(items), items, strict=True):
            check(outputs, feeds)


@pytest.mark.parametrize("watched", [True, False])
def test_a_new_shape_takes_one_upload(discrete, monkeypatch, watched):
    random, uploads = np.random.default_rng(0), []

    def counted(name):
        write = getattr(Queue, name)
        monkeypatch.setattr(Queue, name, lambda *given, **named: uploads.append(name) or write(*given, **named))

    with Session(MIXED, discrete, chain_kernels=False) as session:
        if not watched:
            internals(session)[1].resources.check_last_launch_only()
        for _ in range(2):
            session.run(feeds_for(random, 8, 20))
        counted("write"), counted("_write_unwatched")
        check(session.run(feeds := feeds_for(random, 6, 9)), feeds)
    assert uploads == ["write" if watched else "_write_unwatched"]
