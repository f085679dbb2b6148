import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "tune_own_kernel.py"


@pytest.mark.slow
def test_measures_once_and_multiplies_rightly(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--budget", "2"])

    def run():
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        _, *measured, using, error = capsys.readouterr().out.splitlines()
        assert float(error.split()[-1]) < 1e-5
        return measured, using, (tmp_path / "my_tuning.csv").read_text()

    (measured,), using, stored = run()
    assert measured.startswith("tried ")
    assert "ROWS=" in using
    assert run() == ([], using, stored)
