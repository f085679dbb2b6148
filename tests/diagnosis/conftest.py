import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cli.conftest import cli  # noqa: F401


@pytest.fixture
def no_icd_files(tmp_path, monkeypatch):
    """Child processes see only the ICD files put into this folder, and the embedded driver."""
    folder = tmp_path / "vendors"
    folder.mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
    return folder


@pytest.fixture
def debian_pocl():
    found = sorted(Path("/usr/lib").glob("*/libpocl.so.2"))
    return str(found[0]) if found else pytest.skip("the system's PoCL is not installed")


@pytest.fixture
def fake_driver(tmp_path):
    """Builds a driver without devices, which runs the given C when asked for its platforms."""
    if not shutil.which("gcc"):
        pytest.skip("there is no C compiler")

    def build(name="fake", on_listing="", file="libfake.so"):
        library = tmp_path / file
        library.parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_name("fake_driver.c")
        flags = [f'-DNAME="{name}"', f"-DON_LISTING={on_listing}"]
        subprocess.run(["gcc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        return str(library)

    return build


@pytest.fixture
def python():
    """Runs code in a fresh process, in which OpenCL has not started."""

    def run(code, *arguments, **environment):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)

    return run
