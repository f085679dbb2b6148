"""`clinfer doctor` on systems that are really broken in each of the usual ways, as far as a test can break one."""

import json
import os
import sys
from pathlib import Path

import pytest

from clinfer.diagnosis import installation
from clinfer.diagnosis.advice import findings
from clinfer.diagnosis.checkup import Checkup, OpenCLLibrary, TriedDevice
from clinfer.errors import DeviceError
from clinfer.opencl import devices, pocl_cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these troubles are Linux's")
slow = pytest.mark.slow


def examined(cli, *arguments, status=0):
    report = json.loads(cli("doctor", "--json", *arguments, status=status).out)
    assert report["passed"] == (status == 0)
    return report, {each["kind"]: f"{each['trouble']} {each['remedy']}" for each in reversed(report["findings"])}


@pytest.fixture
def no_driver(no_icd_files, monkeypatch):
    """The loader gives up, even on the embedded driver, when its folder of ICD files does not exist."""
    no_icd_files.rmdir()


@slow
def test_every_device_of_a_sound_system_runs(cli):
    out = cli("doctor").out
    assert "libOpenCL" in out
    for device in devices():
        assert any(device.name in line and line.endswith("runs") for line in out.splitlines())


def test_no_driver_at_all(cli, no_driver):
    out = cli("doctor", status=1).out
    assert "There is no OpenCL device" in out
    assert "pocl-opencl-icd" in out


@slow
def test_icd_files_missing_and_wrong(cli, no_icd_files, debian_pocl, fake_driver, monkeypatch):
    (no_icd_files / "gone.icd").write_text("libgone.so.1\n")
    (no_icd_files / "rusticl.icd").write_text(fake_driver("rusticl") + "\n")
    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    report, advice = examined(cli)
    assert f"--device {debian_pocl}" in advice["no-icd-file"]
    assert "gone.icd" in advice["bad-library"]
    assert "libgone.so.1: cannot open" in advice["bad-library"]
    assert "Set RUSTICL_ENABLE" in advice["rusticl"]
    assert [each["failure"] for each in report["devices"]] == [None]


@slow
def test_a_named_library(cli, no_icd_files, debian_pocl):
    report, advice = examined(cli, "--library", debian_pocl)
    assert "pocl" not in report["unregistered"]
    assert len(report["devices"]) == 2
    assert not any(each["failure"] for each in report["devices"])
    _, advice = examined(cli, "--library", "libm.so.6", status=1)
    assert "is no OpenCL driver" in advice["bad-library"]


@pytest.mark.parametrize(
    ("misdeed", "told"),
    [
        ('fputs("last words", stderr); raise(SIGSEGV)', "crashed (Segmentation fault), after printing: last words"),
        pytest.param("sleep(600)", "gave no answer in 10 s", marks=slow),
    ],
    ids=["crash", "hang"],
)
def test_a_driver_that_takes_the_process_down(cli, no_icd_files, fake_driver, misdeed, told):
    (no_icd_files / "fake.icd").write_text(fake_driver(on_listing=misdeed))
    _, advice = examined(cli, "--timeout", 10 if "sleep" in misdeed else 120, status=1)
    assert f"libfake.so {told}" in advice["driver-crash"]
    assert f"remove {no_icd_files / 'fake.icd'}" in advice["driver-crash"]


@slow
def test_no_linker(cli, no_icd_files, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    _, advice = examined(cli, status=1)
    assert "apt install gcc" in advice["no-linker"]


def test_a_noexec_cache_is_not_blamed_on_the_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pocl_cache, "_executable", lambda place: False)
    with pytest.raises(DeviceError) as caught:
        pocl_cache.check(1, executable=True)
    platform = ("Portable Computing Language", "3.0")
    facts = {"index": 0, "kind": "cpu", "platform": platform[0], "platform_version": platform[1]}
    device = TriedDevice(facts, True, str(caught.value))
    (found,) = findings(Checkup({}, OpenCLLibrary("wheel", "pyopencl", [platform]), None, [], {}, [device]), tmp_path)
    assert found.kind == "cache-folder" and "noexec" in found.trouble


def test_a_driver_that_only_the_systems_loader_finds(tmp_path):
    both, adreno = ("PoCL", "3.0"), ("QUALCOMM Snapdragon(TM)", "OpenCL 2.0")
    loaders = OpenCLLibrary("wheel", "pyopencl", [both]), OpenCLLibrary("libOpenCL.so.1", "the system", [both, adreno])
    (found,) = (each for each in findings(Checkup({}, *loaders, [], {}, []), tmp_path) if "loader" in each.kind)
    assert "QUALCOMM" in found.trouble
    assert "LD_PRELOAD=libOpenCL.so.1" in found.remedy


@pytest.mark.parametrize(("kind", "expected"), [("cpu", ["no-gpu"]), ("gpu", [])])
def test_a_system_without_a_gpu_driver_is_told_what_to_install(tmp_path, kind, expected):
    device = TriedDevice({"kind": kind, "platform": "sound", "platform_version": "3.0"}, True, None)
    checkup = Checkup({}, OpenCLLibrary("wheel", "pyopencl", [("sound", "3.0")]), None, [], {}, [device])
    assert [each.kind for each in findings(checkup, tmp_path)] == expected


def test_device_files_that_are_forbidden(tmp_path, monkeypatch):
    names = ["dri/renderD128", "dri/renderD129", "kfd", "mali0", "kgsl-3d0"]
    (tmp_path / "dev/dri").mkdir(parents=True)
    for name in names:
        (tmp_path / "dev" / name).touch(0o600)
    # Nothing is forbidden to root, who runs the tests in a container.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name == "renderD129")
    advice = findings(Checkup({}, OpenCLLibrary("wheel", "pyopencl"), None, [], {}, []), tmp_path)
    told = [each for each in advice if each.kind == "permission"]
    assert [name for name in names if any(name in each.trouble for each in told)] == names[:1] + names[2:]
    assert 'KERNEL=="kgsl-3d0"' in told[-1].remedy

    node = tmp_path / "dev/kfd"
    node.chmod(0o660)
    os.chown(node, -1, os.getgid() or 1)
    assert f"usermod -aG {node.group()}" in dict(installation.forbidden_nodes(tmp_path))[node]


def test_what_the_files_of_a_board_tell(tmp_path, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    mali, link = (
        tmp_path / "usr/lib/aarch64-linux-gnu/libmali.so.1",
        tmp_path / "sys/class/drm/renderD128/device/driver",
    )
    for path in (mali, link):
        path.parent.mkdir(parents=True)
    mali.touch()
    (tmp_path / "panthor").mkdir()
    link.symlink_to(tmp_path / "panthor")
    assert installation.vendor_libraries(tmp_path) == {"mali": mali}
    assert installation.mesa_drivers(tmp_path) == ["panfrost"]
