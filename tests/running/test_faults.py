"""Exhausted memory, failed builds, full disks, damaged caches, kills and crowds: a clear error or a silent rebuild."""

import itertools
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pyopencl as cl
import pytest
from core.onnx_builder import OnnxBuilder
from running.children import last_words, said_by, started
from running.lookup_model import MODEL, assert_answers, item

import clinfer
from clinfer.opencl import BuildError, Context, OpenCLError, ProgramCache, devices, pocl_cache
from clinfer.tuning.file import TuningFile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and signals")
POCLS = [
    pytest.param(device.index, id=device.driver_version, marks=[pytest.mark.slow] * bool(number))
    for number, device in enumerate(each for each in devices() if each.is_pocl and each.kind == "cpu")
]
RUN = """
try:
    session = Session("model.onnx", int(sys.argv[1]))
    say(digest(session), session.context.builds)
except clinfer.Error as error:
    say(type(error).__name__, error)
"""


def test_whichever_allocation_fails_the_session_goes_on(open_session, monkeypatch):
    def allocate(*arguments):
        if next(allocations) == failing:
            raise OpenCLError("clCreateBuffer", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)
        return allocate_really(*arguments)

    allocate_really, errors = Context._allocate, 0
    monkeypatch.setattr(Context, "_allocate", allocate)
    for failing in itertools.count():
        allocations, session = itertools.count(), None
        try:
            session = open_session(MODEL)
            for rows in (6, 6, 200, 200):
                session.run(item(0, rows))
            list(session.stream([item(0, 200)] * 3))
        except clinfer.DeviceError as error:
            assert "CL_MEM_OBJECT_ALLOCATION_FAILURE" in str(error)
            errors += 1
        needed, allocations = next(allocations), itertools.repeat(None)
        with session or open_session(MODEL) as session:
            for rows in (6, 200):
                assert_answers(session, item(1, rows))
        if needed <= failing:
            break
    assert errors > 4


def outer_sum():
    """Its output has the square of its input's size."""
    m = OnnxBuilder()
    x = m.feed(m.normal(3), ("n",), "x")
    return m.model(m.node("Add", m.node("Unsqueeze", x, [1]), x, name="y"))


@pytest.mark.parametrize("chained", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", POCLS)
def test_memory_that_really_runs_out(tmp_path, device, chained):
    (tmp_path / "model.onnx").write_bytes(outer_sum())
    code = """
import resource
session = Session("model.onnx", int(sys.argv[1]), chain_kernels=sys.argv[2] == "True")
def run(n):
    return session.run({"x": np.ones(n, "f4")})["y"].sum()
run(32), run(48), run(64)
room = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (600 << 20)
resource.setrlimit(resource.RLIMIT_AS, (room, room))
for n in (16_000, 10_000):  # No room for the arena; then none for the output.
    try:
        run(n)
    except clinfer.DeviceError as error:
        say("bytes" in str(error) or "MiB" in str(error) or error, run(32))
"""
    assert said_by(tmp_path, code, device, chained) == ["True 2048.0"] * 2


@pytest.mark.gpu
def test_a_gpu_that_is_really_full(context_on):
    with Context(context_on("gpu").device) as context, clinfer.Session(outer_sum(), context) as session:
        session.run({"x": np.ones(32, "f4")})
        hoard = []
        with pytest.raises(clinfer.DeviceError):
            # A driver may move idle buffers to the host, so the test gives up at some point.
            for _ in range((context.device.global_memory >> 30) + 2):
                hoard.append(context.buffer(1 << 30))
                context.queue.fill(hoard[-1], 1).wait()
            pytest.skip("this driver pages buffers out")
        try:
            assert session.run({"x": np.ones(24_000, "f4")})["y"][-1, -1] == 2
        except clinfer.DeviceError as error:
            assert "CL_" in str(error)
        hoard.clear()
        assert session.run({"x": np.ones(32, "f4")})["y"].sum() == 2048


def test_a_failed_build_carries_its_log_and_can_be_tried_again(open_session, monkeypatch):
    def broken(context, sources, *arguments, **options):
        return build(context, [f"{source}\n#error on purpose" for source in sources], *arguments, **options)

    build = Context.programs
    with open_session(MODEL) as session:
        with monkeypatch.context() as patch, pytest.raises(BuildError, match="on purpose"):
            patch.setattr(Context, "programs", broken)
            session.run(item(0))
        assert_answers(session, item(0))


@pytest.mark.parametrize("device", POCLS)
def test_a_limit_on_files_is_named_and_does_not_end_the_process(tmp_path, device):
    code = f"""
import resource
clinfer.opencl.devices()
resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, -1))
{RUN}
"""
    (said,) = said_by(tmp_path, code, device, XDG_CACHE_HOME=tmp_path)
    assert said.startswith("DeviceError PoCL cannot write") and "File too large" in said


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("may not mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["full", "read-only"])
def test_a_disk_that_takes_nothing_costs_only_time_and_loses_nothing(tmp_path, small_disk, state):
    file = TuningFile(small_disk / "clinfer" / "tuning.csv")
    file.add("saved;1;1;1")
    if state == "full":
        with pytest.raises(OSError, match="No space"):
            (small_disk / "ballast").write_bytes(bytes(1 << 20))
    else:
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    code = RUN + RUN.replace("[1]))", "[1]), tuning='rapid', tuning_budget=0.1)")
    ran, tuned = said_by(tmp_path, code, 0, XDG_CACHE_HOME=small_disk)
    assert ran.split()[0] == said_by(tmp_path, RUN, 0)[0].split()[0]
    assert tuned.startswith("TuningFileError cannot write the tuning file")
    assert [name for name, _ in file.read().rows] == ["saved"]


@pytest.mark.slow
@pytest.mark.parametrize("device", POCLS)
@pytest.mark.parametrize("whose", ["programs", "pocl"])
def test_damaged_caches_are_built_again(tmp_path, device, whose):
    (first,) = said_by(tmp_path, RUN, device, XDG_CACHE_HOME=tmp_path)
    for path in (tmp_path / "clinfer" / whose).rglob("*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)
    assert said_by(tmp_path, RUN, device, XDG_CACHE_HOME=tmp_path)[0].split()[0] == first.split()[0]


def test_a_hundred_kills_while_saving_lose_nothing(tmp_path):
    """The child forks each victim, which spares it a hundred imports."""
    code = """
import itertools, pathlib, random, time, filelock
from clinfer.opencl import ProgramCache
from clinfer.tuning.file import TuningFile
file, cache, chance = TuningFile(pathlib.Path("tuning.csv")), ProgramCache("programs"), random.Random(0)
for victim in range(100):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        with file.note() as leave:
            for count in itertools.count():
                name = f"row-{victim}-{count}"
                leave(f"note-{victim};1;1;1")
                file.add(f"{name};1;1;1")
                cache.store(name, name.encode() * 2000)
                os.write(writing, f"{name} ".encode())
    os.close(writing)
    with open(reading, "rb", buffering=0) as saved:
        first = saved.read(1)
        time.sleep(chance.uniform(0, 0.01))
        os.kill(child, 9)
        os.waitpid(child, 0)
        say((first + saved.read()).decode())
"""
    saved = " ".join(said_by(tmp_path, code)).split()
    file, cache = TuningFile(tmp_path / "tuning.csv"), ProgramCache(tmp_path / "programs")
    with file.note():
        file.add("last;1;1;1")
    assert len(saved) >= 100 and {*saved} <= {name for name, _ in file.read().rows}
    for name in {*saved, *(path.stem for path in cache.folder.glob("*.clprogram"))}:
        assert cache.load(name) == name.encode() * 2000
    assert {path.name for path in tmp_path.glob("tuning*")} <= {"tuning.csv", "tuning.csv.lock"}


@pytest.mark.slow
def test_kills_while_compiling_and_tuning_leave_all_usable(tmp_path):
    code = """
say("ready")
session = Session("model.onnx", "cpu", tuning="rapid", tuning_budget=0.5)
digest(session)
say("done")
"""
    chance = random.Random(0)
    for _ in range(6):
        with started(tmp_path, code, XDG_CACHE_HOME=tmp_path) as child:
            child.stdout.readline()
            time.sleep(chance.uniform(0.1, 1.5))
    assert said_by(tmp_path, code, XDG_CACHE_HOME=tmp_path) == ["ready", "done"]


@pytest.mark.slow
def test_eight_processes_share_a_cold_cache_and_a_tuning_file(tmp_path):
    code = """
import pathlib
from clinfer.tuning.file import TuningFile
pathlib.Path("untuned.csv").touch()
say(digest(Session("model.onnx", "cpu", tuning_file="untuned.csv")))
session = Session("model.onnx", "cpu", tuning="rapid", tuning_budget=0.1)
session.run(FEEDS)
for count in range(25):
    TuningFile(session.tuner.path).add(f"row-{sys.argv[1]}-{count};1;1;1")
say(*session.tuner._used)
"""
    with ExitStack() as stack:
        children = [stack.enter_context(started(tmp_path, code, each, XDG_CACHE_HOME=tmp_path)) for each in range(8)]
        digests, results = zip(*map(last_words, children), strict=True)
    wanted = {*" ".join(results).split(), *(f"row-{each}-{count}" for each in range(8) for count in range(25))}
    assert len(set(digests)) == 1 and len(wanted) > 200
    assert wanted <= {name for name, _ in TuningFile(tmp_path / "clinfer" / "tuning.csv").read().rows}


def test_pocls_folder_is_trimmed_and_cleared_only_when_nobody_uses_it(tmp_path, monkeypatch):
    def entries():
        return sorted(path.name for path in pocl_cache.folder().glob("??/*"))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lock = pocl_cache.folder() / "clinfer.lock"
    for age, name in enumerate(["old", "new", "newest"]):
        (entry := pocl_cache.folder() / "AB" / name).mkdir(parents=True)
        with (entry / "program.bc").open("wb") as file:
            file.truncate(pocl_cache.MAX_BYTES * 2 // 5)
        for path in (entry / "program.bc", entry):
            os.utime(path, (age, age))
    start = "clinfer.opencl.devices(); say(os.environ['POCL_CACHE_DIR'])"
    with started(tmp_path, start + "; import time; time.sleep(1000)") as user:
        assert user.stdout.readline().strip() == str(pocl_cache.folder())
        os.utime(lock, (0, 0))
        said_by(tmp_path, start)
        assert not pocl_cache.clear() and entries() == ["new", "newest", "old"]
    said_by(tmp_path, start)
    assert entries() == ["new", "newest"]
    assert pocl_cache.clear() and pocl_cache.nbytes() == 0
