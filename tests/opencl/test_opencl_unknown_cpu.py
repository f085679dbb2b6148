"""The embedded driver on a CPU that its LLVM does not know."""

import subprocess
import sys

import pytest

from clinfer.opencl import devices, pocl_pool
from clinfer.opencl.quirks import pocl_cpu

FORGETFUL = """
import ctypes, numpy as np, pyopencl as cl
from clinfer.opencl import Context, Launch
from clinfer.opencl.quirks import pocl_cpu

(device,) = next(each for each in cl.get_platforms() if each.version == pocl_cpu._EMBEDDED).get_devices()
name = ctypes.c_char_p.from_address(device.int_ptr + pocl_cpu._NAME_OFFSET)
assert device.version.endswith("-" + name.value.decode())
name.value = unknown = b"generic"
pocl_cpu.is_unknown = lambda device: True  # The version names the real CPU.
with Context("3.0-rc2", cache=None) as context:
    program = context.program("__kernel void fill(__global int *x) { x[get_global_id(0)] = 7; }")
    x = np.zeros(4, np.int32)
    buffer = context.upload(x)
    context.queue.run([Launch(program.kernel("fill").bind(buffer), groups=(4,), group_size=(1,))])
    context.queue.read(buffer, x)
print(x.tolist())
"""


@pytest.fixture
def embedded():
    found = [device for device in devices() if device.platform_version == pocl_cpu._EMBEDDED]
    if not found:
        pytest.skip("no embedded driver")
    return found[0]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("avx avx2 fma bmi2 avx512f avx512cd avx512vl avx512bw avx512dq", "skylake-avx512"),
        ("avx avx2 fma bmi2 avx512f avx512cd", "haswell"),
        ("avx avx2", "sandybridge"),
        ("", "x86-64"),
    ],
)
def test_the_stand_in_asks_for_no_more_than_the_cpu_has(flags, name):
    assert pocl_cpu.stand_in(frozenset(flags.split())) == name


def test_a_generic_cpu_runs_kernels(embedded, tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    ended = subprocess.run([sys.executable, "-c", FORGETFUL], capture_output=True, text=True, check=False)
    assert ended.stdout == "[7, 7, 7, 7]\n", ended.stderr


def test_workers_compile_for_this_cpu(embedded):
    job = pocl_pool.BuildJob("fill", "__kernel void fill(__global int *x) { *x = 7; }", "", [])
    ((_, binary),) = pocl_pool.run(embedded, [job])
    assert binary.startswith(b"poclbin")
