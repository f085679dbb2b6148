"""What a session accepts as an input, and what it says of the rest."""

import ml_dtypes
import numpy as np
import pytest
from core.onnx_builder import OnnxBuilder

import clinfer
from clinfer import Session
from clinfer.opencl import Context, DeviceArray


def unaligned(array):
    result = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    assert not result.flags.aligned
    return result


LAYOUTS = {
    "Fortran order": np.asfortranarray,
    "strided": lambda array: array.repeat(2, 1)[:, ::2],
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "unaligned": unaligned,
    "broadcast": lambda array: np.broadcast_to(array[0], array.shape),
    "other-endian": lambda array: array.astype(array.dtype.newbyteorder()),
    "wider": lambda array: np.asfortranarray(array, f">{array.dtype.kind}8"),
    "lists": lambda array: array.tolist(),
    "a subclass": np.ma.array,
    "a buffer": memoryview,
}


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_every_layout_gives_the_same_bits(context, backend):
    m = OnnxBuilder()
    x = m.feed(np.tile(m.normal(300), (7, 1)), ("rows", 300))
    ids = m.feed(np.tile(m.random.integers(0, 7, 5, "i4"), (2, 1)))
    model = m.model(m.node("Gather", m.node("ReduceSum", x, [1]), ids), m.node("MatMul", x, m.normal(300, 3)), x)
    with Session(model, context if backend == "fused" else "auto", backends=[backend]) as session:
        plain = session.run(m.feeds)
        for layout, arrange in LAYOUTS.items():
            for name, output in session.run({name: arrange(array) for name, array in m.feeds.items()}).items():
                np.testing.assert_array_equal(output, plain[name], layout, strict=True)
                assert type(output) is np.ndarray and output.flags.carray, layout


def echo(dtype, given, shape=("n",)):
    m = OnnxBuilder()
    x = m.feed(np.zeros((1,) * len(shape), dtype), shape, "x")
    with Session(m.model(m.node("Identity", x, name="y")), backends=["reference"]) as session:
        return session.run({"x": given})["y"]


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("f4", [1, 2]),
        ("f4", np.array([0.1, np.inf, np.nan, 1e-300])),
        ("f4", range(3)),
        ("f2", np.array([0.5], "f4")),
        (ml_dtypes.bfloat16, [0.5, 3]),
        ("c8", np.array([1 + 2j], ">c16")),
        ("u1", [0, 255]),
        ("i8", np.array([2**32 - 1], "u4")),
        ("i8", []),
        ("?", [1, 0]),
        ("?", []),
        ("O", ["a", "né"]),
        ("O", np.array(["a", "né"])),
    ],
)
def test_what_the_caller_means_is_converted(dtype, given):
    np.testing.assert_array_equal(echo(dtype, given), np.array(given, dtype), strict=True)


@pytest.mark.parametrize("given", [3, 3.0, np.float64(3), np.array(3, ">f4")])
def test_a_scalar_stays_one(given):
    np.testing.assert_array_equal(echo("f4", given, ()), np.float32(3), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        ("f4", np.zeros(2, "u1"), r"must be float32\[n\], not uint8\[2\]"),
        ("f4", [1e39], r"not float64\[1\] with values beyond float32"),
        ("f4", [1j], "not complex128"),
        ("f4", ["1.5"], "not <U3"),
        ("f4", [None], "not object"),
        ("f4", 1.5, r"not float64\[\]"),
        ("f4", np.ma.array([1.0, 2.0], mask=[0, 1]), r"must be float32\[n\].* masked"),
        ("f4", np.broadcast_to(np.float32(0), (2**60,)), "too large"),
        ("i8", [1.5], "not float64"),
        ("i8", np.array([2**63], "u8"), "beyond int64"),
        ("i8", [2**70], "not object"),
        ("i8", np.array([1], "m8[s]"), "not timedelta64"),
        ("u1", [-1], "beyond uint8"),
        ("?", [2], "beyond bool"),
        ("O", [1.5], r"must be object\[n\], not float64\[1\]"),
        ("O", [["a"]], r"not <U1\[1, 1\]"),
    ],
)
def test_the_rest_is_refused_with_both_types_and_shapes(dtype, given, message):
    with pytest.raises(clinfer.InputError, match=message):
        echo(dtype, given)


def test_a_device_array_of_another_type_or_context_is_refused(context):
    m = OnnxBuilder()
    model = m.model(m.node("Neg", m.floats(4), name="y"))
    with Session(model, context) as session, Context(context.device, cache=None) as other:
        with pytest.raises(clinfer.InputError, match=r"not float64\[4\]"):
            session.run({"x0": DeviceArray(context.buffer(32), (4,), "f8")})
        with pytest.raises(clinfer.InputError, match="another context"):
            session.run({"x0": DeviceArray(other.buffer(16), (4,), "f4")})
        np.testing.assert_array_equal(session.run(m.feeds)["y"], -m.feeds["x0"])
