"""Commands that fail after they were queued."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pyopencl as cl
import pytest

HERE = Path(__file__).parent
COMMANDS = {
    "run": 4,
    "on_device": 4,
    "chained": 2,
    "stream": 12,
    "profile": 8,
    "read": 5,
    "last_launch": 1,
    "mapped": 4,
    "event": 2,
    "other_thread": 1,
    "timed": 3,
    "pinned": 1,
}
"""How many each use queues at least."""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "failing.so"
    subprocess.run(["gcc", "-shared", "-fPIC", HERE / "failing_commands.c", "-o", library], check=True)
    preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}"
    environment = os.environ | {"LD_PRELOAD": preloaded, "REAL_LOADER": inspect.getfile(cl.Context)}
    command = [sys.executable, HERE / "failing_commands.py"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


@pytest.mark.parametrize("use", COMMANDS)
def test_whichever_command_fails_it_is_a_device_error(outcomes, use):
    assert len(outcomes[use]) >= COMMANDS[use]
    assert [each for each in outcomes[use] if "CL_OUT_OF_RESOURCES (-5)" not in each] == []
