import os
import subprocess
import sys
from pathlib import Path

import pytest

CONFTEST = """
from skips import SkipReport

def pytest_configure(config):
    config.pluginmanager.register(SkipReport(strict=True))
"""


@pytest.mark.parametrize(
    ("code", "status", "line"),
    [
        ("def test_b(): pytest.skip('no GPU')", 0, "\nno GPU (1)\n    test_b.py\n"),
        ("def test_b(): pytest.skip('tired')", 1, "UNEXPECTED: tired (1)\n    test_b.py::test_b\n"),
        ("def test_b(): pytest.xfail('wrong')", 1, "UNEXPECTED: expected to fail: wrong (1)"),
        ("pytest.importorskip('absent')", 1, "UNEXPECTED: could not import 'absent'"),
    ],
)
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_only_an_expected_skip_passes(tmp_path, workers, code, status, line):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_a.py").write_text("def test_a(): pass")
    (tmp_path / "test_b.py").write_text(f"import pytest\n{code}")
    alone = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-n", str(workers)]
    ended = subprocess.run(command, cwd=tmp_path, env=os.environ | alone, capture_output=True, text=True)
    assert ended.returncode == status and line in ended.stdout, ended.stdout + ended.stderr
