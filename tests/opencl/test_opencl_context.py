import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from clinfer.errors import ClosedError, DeviceError, OptionError
from clinfer.opencl import Buffer, Context, Launch, select_device
from clinfer.opencl import context as context_module
from clinfer.opencl.sharing import create_context


def test_unload_drains_and_releases_and_load_starts_again(each_context, scale_source):
    context, out = each_context, np.zeros(8, np.float32)
    buffer = context.upload(np.ones(8, np.float32))
    kernel = context.program(scale_source).kernel("scale").bind(buffer, np.float32(3))
    context.queue.dispatch(kernel, (8,), (1,))
    context.queue.read(buffer, out, blocking=False)
    context.unload()
    assert (out == 3).all() and buffer.released and kernel.released
    with pytest.raises(ClosedError, match="unloaded"):
        context.buffer(4)
    context.load()
    with pytest.raises(ClosedError, match="released"):
        context.queue.run([Launch(kernel, (8,), (1,))])
    context.queue.read(context.upload(np.full(8, 5, np.float32)), out)
    assert (out == 5).all()
    context.close()
    with pytest.raises(ClosedError, match="closed"):
        context.load()


def test_only_the_profiling_queue_profiles(each_context):
    assert each_context.queue.handle.properties == 0
    assert each_context.profiling_queue().handle.properties == cl.command_queue_properties.PROFILING_ENABLE
    assert each_context.profiling_queue() is each_context.profiling_queue()


@pytest.mark.parametrize("raw", [False, True])
def test_borrowed_objects_stay_the_applications(each_device, scale_source, raw):
    theirs = cl.Context([each_device.handle])
    queue, memory = cl.CommandQueue(theirs), cl.Buffer(theirs, cl.mem_flags.READ_WRITE, 32)
    objects = (theirs, queue, memory)
    before = [item.reference_count for item in objects]
    lent = [item.int_ptr if raw else item for item in objects]
    with Context.borrow(*lent[:2], cache=None) as context, Buffer.borrow(lent[2]) as buffer:
        assert context.device == each_device and context.queue.handle == queue
        context.queue.write(buffer, np.arange(8, dtype=np.float32))
        context.queue.dispatch(context.program(scale_source).kernel("scale").bind(buffer, np.float32(2)), (8,), (1,))
    assert all(item.reference_count >= count for item, count in zip(objects, before, strict=True))
    out = np.empty(8, np.float32)
    cl.enqueue_copy(queue, out, memory)
    np.testing.assert_array_equal(out, 2 * np.arange(8))


def test_closing_gives_back_every_reference(each_device):
    theirs = cl.Context([each_device.handle])
    before = theirs.reference_count
    with Context.borrow(theirs, cache=None) as context:
        buffer = context.buffer(4096)
        kept = [buffer.view(0, 8), context.profiling_queue(), context.queue]
    assert theirs.reference_count == before and all(item.released for item in kept)


def test_unfit_loans_are_refused(each_device):
    one, other = cl.Context([each_device.handle]), cl.Context([each_device.handle])
    unordered = cl.CommandQueue(one, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    for loan in [(one, cl.CommandQueue(other)), (one, unordered), (None, None), (0, None)]:
        with pytest.raises(OptionError):
            Context.borrow(*loan)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads each thread's CPU time from /proc")
def test_threads_bounds_the_threads_that_compute(each_device):
    if each_device.kind != "cpu":
        pytest.skip("threads applies to CPU devices")

    def cpu_ticks():
        ticks = {}
        for thread in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{thread}/stat") as status:
                ticks[thread] = int(status.read().rpartition(")")[2].split()[11])
        return ticks

    source = """__kernel void spin(__global float *x) {
        float s = x[get_global_id(0)];
        for (int i = 0; i < 1000000; i++) s = s * 0.999f + 1.0f;
        x[get_global_id(0)] = s;
    }"""
    with Context(each_device, threads=1, cache=None) as context:
        assert context.device.compute_units == 1
        kernel = context.program(source).kernel("spin").bind(context.upload(np.zeros(256, np.float32)))
        context.queue.dispatch(kernel, (1,), (1,), event=True).wait()
        before = cpu_ticks()
        context.queue.dispatch(kernel, (256,), (1,), event=True).wait()
        spent = [ticks - before.get(thread, 0) for thread, ticks in cpu_ticks().items()]
    assert max(spent) > 0.8 * sum(spent)


def test_threads_option():
    cpu = select_device("cpu")
    for threads in (0, 10_000):
        with Context(cpu, threads=threads) as context:
            assert context.device == cpu
    for device, threads in [(cpu, -1), (cpu, 1.5), (replace(cpu, kind="gpu"), 1)]:
        with pytest.raises(OptionError, match="threads"):
            Context(device, threads=threads)


def test_gl_sharing_is_refused_without_the_extension(each_device):
    with pytest.raises(DeviceError, match="cl_khr_gl_sharing"):
        Context.share_with_gl(0x10, 0x20, replace(each_device, extensions=frozenset()))


def test_gl_sharing_passes_the_egl_handles(each_device, monkeypatch):
    passed = []

    def without_gl(device, properties):
        passed.extend(properties)
        return create_context(device, properties[4:])

    monkeypatch.setattr(context_module, "create_context", without_gl)
    with Context.share_with_gl(
        0x10, 0x20, replace(each_device, extensions=frozenset({"cl_khr_gl_sharing"}))
    ) as context:
        assert context.handle.devices == [each_device.handle]
    assert passed == [0x2008, 0x10, 0x2009, 0x20, 0x1084, each_device.handle.platform.int_ptr, 0]


def run_python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    command = [sys.executable, "-c", "from clinfer.opencl import *\nfrom clinfer.errors import *\n" + code]
    ended = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_at_once():
    code = """
import os
context = Context(cache=None)
if os.fork() == 0:
    for use in (context.queue.wait, lambda: context.queue.run([]), lambda: context.buffer(4), Context):
        try: use()
        except DeviceError as error: print(error, flush=True)
    context.close()
    os._exit(0)
os.wait()
context.queue.wait()
"""
    assert run_python(code).count("forked") == 4


def test_an_unusable_cache_home_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    code = """
with Context("cpu") as context:
    context.queue.dispatch(context.program("__kernel void nothing() {}").kernel("nothing"), (1,), (1,))
print("ran")
"""
    assert "ran" in run_python(code, XDG_CACHE_HOME=str(tmp_path / "file" / "cache"))


@pytest.mark.skipif(sys.platform != "linux", reason="PoCL links with ld on Linux")
def test_a_missing_linker_is_named(tmp_path, each_device):
    if not (each_device.is_pocl and each_device.driver_version.startswith("3.")):
        pytest.skip("only these drivers are known to look for ld on PATH")
    code = f"""
try: Context({each_device.index}, cache=None).program("__kernel void nothing() {{}}")
except DeviceError as error: print(error)
"""
    assert "needs the system's linker" in run_python(code, PATH=str(tmp_path))
