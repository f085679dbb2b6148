import json
import re
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import clinfer
from clinfer.opencl import devices, select_device


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True)


def report(cli, *arguments):
    """Fails on anything but one value of strict JSON."""
    return json.loads(cli(*arguments, "--json", "--verbose").out, parse_constant=pytest.fail)


@pytest.mark.parametrize(("option", "text"), [("--help", "profile"), ("--version", metadata.version("clinfer"))])
def test_help_and_version_load_neither_opencl_nor_numpy(option, text):
    ended = python("-X", "importtime", "-m", "clinfer", option)
    assert text in ended.stdout
    assert not re.search(r"\| +(numpy|pyopencl)$", ended.stderr, re.MULTILINE)


def test_every_public_name_is_there():
    assert all(getattr(clinfer, name) and name in dir(clinfer) for name in clinfer.__all__)
    assert not hasattr(clinfer, "absent")


def test_every_command_has_json_and_verbose(cli):
    commands = re.findall(r"^\W ([a-z]+)  ", cli("--help").out, re.MULTILINE)
    assert {"run", "profile", "cache"} < set(commands)
    for command in commands:
        assert {"--json", "--verbose"} < set(cli(command, "--help").out.split()), command


def test_devices_and_cache_as_json(cli):
    listed = report(cli, "devices")
    assert [each["name"] for each in listed["devices"]] == [device.name for device in devices()]
    assert listed["auto"] == select_device().index
    cache = report(cli, "cache")
    assert cli("cache").out.startswith(f"{cache['programs']:,} program")


def test_bench_tune_and_inspect_as_json(cli, classifier):
    bench = report(cli, "bench", classifier, "--runs", 3)
    assert bench["runs"] == 3
    assert 0 < bench["fastest_ms"] <= bench["median_ms"] <= bench["p90_ms"]
    inspected = report(cli, "inspect", classifier)
    assert inspected["inputs"] == [{"name": "x", "shape": ["batch", 24], "dtype": "float32", "quantization": None}]
    layers = [[layer["name"] for layer in step["layers"]] for step in inspected["steps"]]
    assert layers == [["dense", "rectify"], ["normalise"]]
    assert "source" not in inspected["steps"][0]
    assert "__kernel" in report(cli, "inspect", classifier, "--source")["steps"][0]["source"]
    tuned = report(cli, "tune", classifier, "--tuner-file", "tuned.csv", "--tuner-budget", 0.2)
    assert tuned["file"].endswith("tuned.csv")
    assert tuned["kernels"][0]["tried"] >= 1


def test_what_is_not_finite_is_still_json(cli, identity):
    np.save("x.npy", np.array([np.nan, 2, np.inf, 4], np.float32))
    y = report(cli, "run", identity([4]), "x.npy", "--backends", "reference")["outputs"]["y"]
    assert [(each["index"], each["value"]) for each in y["top"]] == [([2], None), ([3], 4), ([1], 2), ([0], None)]
    assert (y["nan"], y["infinite"], y["statistics"]["mean"]) == (1, 1, 3)


def test_verbose_shows_the_log_and_where_a_failure_came_from(cli, classifier):
    assert "info: running on" in cli("run", classifier, "-v").err
    assert "Traceback" in cli("run", "absent.onnx", "-v", status=1).err
    assert "info:" not in cli("run", classifier).err


def test_a_program_hears_of_host_layers_unless_it_says_otherwise(with_host_layer):
    program = """if True:
        import logging, sys, numpy, clinfer
        for level in (logging.NOTSET, logging.ERROR):
            logging.getLogger("clinfer").setLevel(level)
            clinfer.Session(sys.argv[1]).run({"x": numpy.ones((2, 3, 3), "float32")})
        assert not logging.getLogger().handlers
    """
    ended = python("-c", program, with_host_layer)
    assert (ended.stdout, ended.stderr.count("running on the host: Det")) == ("", 1)
