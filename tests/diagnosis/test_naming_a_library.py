"""A driver's library as the device, with the system's ICD files hidden."""

import numpy as np
import pytest
from core.onnx_builder import OnnxBuilder

from clinfer import DeviceError
from clinfer.opencl import devices, select_device

COMMAND = "from clinfer.cli import main; main()"
SESSION = """
import sys, clinfer
with clinfer.Session(sys.argv[1], device=sys.argv[2]) as session:
    print(session.device.driver_version, *session.run({"x0": [1, -2, 3]}).values())
"""


@pytest.fixture
def model(tmp_path):
    m = OnnxBuilder()
    (tmp_path / "neg.onnx").write_bytes(m.model(m.node("Neg", m.floats(3))))
    return tmp_path / "neg.onnx"


@pytest.fixture(autouse=True)
def _environment_restored(monkeypatch):
    monkeypatch.setenv("OCL_ICD_FILENAMES", "")


def test_from_python(python, model, no_icd_files, debian_pocl):
    assert "debian" not in python("import clinfer.opencl as cl; print(*cl.devices())").stdout
    ended = python(SESSION, model, debian_pocl)
    assert f"debian {np.array([-1.0, 2, -3])}" in ended.stdout, ended.stderr


@pytest.mark.slow
def test_from_a_command(python, model, no_icd_files, debian_pocl):
    ended = python(COMMAND, "run", model, "--device", debian_pocl)
    assert (ended.returncode, "debian" in ended.stderr) == (0, True), ended.stderr


@pytest.mark.slow
def test_as_the_baseline_of_a_comparison(python, model, no_icd_files, debian_pocl):
    ended = python(COMMAND, "compare", model, "--device", "3.0", "--against-device", debian_pocl)
    assert ended.returncode == 0, ended.stderr
    assert ["debian" in line for line in ended.stderr.splitlines()[-2:]] == [False, True]


def test_one_that_the_loader_has_already_can_be_named_at_any_time(debian_pocl):
    if not any("debian" in device.driver_version for device in devices()):
        pytest.skip("the system's ICD files are hidden")
    assert "debian" in select_device(debian_pocl).driver_version


def test_each_refusal_names_its_cause(fake_driver):
    devices()
    causes = {"/nowhere/libmali.so": "cannot load", "libm.so.6": "no OpenCL driver", fake_driver(): "only once"}
    for library, cause in causes.items():
        with pytest.raises(DeviceError, match=cause):
            select_device(library)


def test_a_library_without_the_loaders_extension_is_to_be_preloaded(debian_pocl):
    with pytest.raises(DeviceError, match="LD_PRELOAD=libOpenCL"):
        select_device("libOpenCL.so.1")
