"""ONNX's back-end interface, and the onnx package's node tests through it."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx_format.onnx_models import floats, one_node, parsed

from clinfer import onnx_backend
from clinfer.errors import InputError, OptionError, UnsupportedError
from clinfer.formats import load_model

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
STATED = {
    "cases": r"([\d,]+) node tests, reference back end",
    "reference": r"node tests, reference back end \|\D*([\d,]+) pass",
    "device": r"the same on PoCL \|\D*([\d,]+) pass",
    "without host": r"([\d,]+) of them with no host layer",
}
"""Where the page states each count. The tests hold them as floors."""
SHARES = 12
"""On the device the cases are split, so that they can run side by side."""

RANDOM = "the expected numbers are one draw of a random operator"
NOISE = "it expects NumPy's rounding noise, to 1e-7, where the result is zero"
HALF = "the tolerance is one float16 step, and the expected result was rounded at other points"
PASSES_ON_POCL = "test_attention_4d_causal_fp16"
KNOWN_FAILURES = {
    PASSES_ON_POCL: HALF,
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the overhang of ceil_mode as padding, and ONNX Runtime and clinfer do not"
    ),
    "test_bernoulli": RANDOM,
    "test_bernoulli_double": RANDOM,
    "test_bernoulli_seed": RANDOM,
    "test_dft_inverse": NOISE,
    "test_dft_inverse_opset19": NOISE,
}
CORNERS = "it expects the last sample short of the corner; onnx 1.24 expects what ONNX Runtime and clinfer give"
BEFORE_1_24 = {
    "test_maxunpool_export_with_output_shape": "its indices are not into output_shape; onnx 1.24 corrected them",
    "test_resize_downsample_scales_cubic_align_corners": CORNERS,
    "test_resize_downsample_scales_linear_align_corners": CORNERS,
}
OLDER_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
if OLDER_ONNX:
    KNOWN_FAILURES |= BEFORE_1_24


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if "expanded" not in case.name]


def unpacked(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_similar(got, wanted, case):
    """The runner's own comparison, which by itself cannot take a scalar in a sequence."""
    if isinstance(wanted, list | tuple):
        for ours, theirs in zip(got, wanted, strict=True):
            assert_similar(ours, theirs, case)
    else:
        Runner.assert_similar_outputs([unpacked(wanted)], [got], case.rtol, case.atol)


def failure(case, backends, **options):
    try:
        for inputs, outputs in case.data_sets:
            got = onnx_backend.run_model(case.model, list(map(unpacked, inputs)), backends=backends, **options)
            assert_similar(got, outputs, case)
    except Exception as error:
        return error
    return None


def stated(count):
    return int(re.search(STATED[count], PAGE.read_text(encoding="utf-8"))[1].replace(",", ""))


def floor(count, cases):
    """The stated count, less the cases that an older onnx lacks or has wrong."""
    return stated(count) - OLDER_ONNX * (stated("cases") - len(cases) + len(BEFORE_1_24))


def assert_only_known(errors):
    failures = {name: " ".join(repr(error).split())[:300] for name, error in errors.items() if error is not None}
    assert {name: text for name, text in failures.items() if name not in KNOWN_FAILURES} == {}


def test_node_tests_on_the_reference_back_end(cases):
    errors = {case.name: failure(case, ["reference"]) for case in cases}
    assert_only_known(errors)
    assert list(errors.values()).count(None) >= floor("reference", cases)


def test_the_page_counts_no_known_failure_but_one_that_passes_on_pocl(cases, context_on):
    assert stated("without host") <= stated("device") <= stated("reference") + 1
    for case in cases:
        if case.name == PASSES_ON_POCL and stated("device") > stated("reference"):
            assert failure(case, ["fused"], device=context_on("cpu")) is None


@pytest.fixture
def counts_folder(tmp_path_factory, worker_id, context):
    """One for a device's shares, whichever workers run them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / f"node-tests-{context.device.kind}"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests_on_the_device(cases, context, share, counts_folder):
    errors, without_host = {}, 0
    for case in cases[share::SHARES]:
        errors[case.name] = failure(case, ["fused"], device=context)
        if errors[case.name] is None:
            without_host += not load_model(case.model.SerializeToString()).host_nodes
        elif isinstance(errors[case.name], UnsupportedError):
            errors[case.name] = failure(case, ["fused", "reference"], device=context)
    assert_only_known(errors)

    # The share that ends last holds the totals.
    unfinished = counts_folder / str(share)
    unfinished.write_text(json.dumps({"device": list(errors.values()).count(None), "without host": without_host}))
    unfinished.rename(unfinished.with_suffix(".json"))
    shares = [json.loads(file.read_text()) for file in counts_folder.glob("*.json")]
    if len(shares) == SHARES:
        for count in ("device", "without host"):
            assert sum(each[count] for each in shares) >= floor(count, cases) - (not context.device.is_pocl), count


def test_inputs_by_position_or_name_and_outputs_by_either():
    x = floats(3)
    prepared = onnx_backend.prepare(parsed("g (float[3] x) => (float[3] y, float[3] z) { y = Neg(x)  z = Abs(x) }"))
    with prepared.session:
        for inputs in x, [x], {"x": x}:
            outputs = prepared.run(inputs)
            np.testing.assert_array_equal([outputs[0], outputs["z"]], [-x, abs(x)])
        with pytest.raises(InputError, match="takes 1 inputs"):
            prepared.run([x, x])
        with pytest.raises(OptionError):
            prepared.run([x], fast=True)


def test_run_node_honours_the_operator_set():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), floats(2, 3, 4)
    for version, axes in (11, (1, 2)), (13, 2):
        (y,) = onnx_backend.run_node(node, [x], opset_version=version, backends=["reference"])
        np.testing.assert_allclose(y.sum(axes), 1, rtol=1e-6)


def test_compatibility_and_devices():
    assert onnx_backend.is_compatible(one_node("Relu", [floats(2)])[0])
    assert not onnx_backend.is_compatible(one_node("Frobnicate", [floats(2)])[0])
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("no such device")
