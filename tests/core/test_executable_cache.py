"""A session takes its executables from the cache, but only where compiling would give the same."""

import dataclasses
import errno
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from core import stored_models
from core.onnx_builder import OnnxBuilder, oracle
from core.stored_models import rows
from onnx import helper
from state.state_models import parsed
from tflite_format.oracle import assert_streams_alike
from tflite_format.stateful_models import streaming_convolutions
from tflite_format.writer import ModelWriter

from clinfer import Session, UnsupportedError
from clinfer.compiler.compiler import Compiler
from clinfer.compiler.scheduling import tuning_key
from clinfer.diagnosis.trace import RunTrace
from clinfer.engine import cache, opening, software
from clinfer.engine.cache import ExecutableCache
from clinfer.executable import Cache
from clinfer.formats import files, load_model
from clinfer.formats.origin import Origin
from clinfer.opencl import Context, ProgramCache
from clinfer.session import internals
from clinfer.targets import recognition
from clinfer.tuning import Choice, table


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def context(request, context_on):
    """With the user's cache, which the tests have moved."""
    with Context(context_on(request.param).device) as context:
        yield context


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(stored_models.layer())
    return tmp_path / "model.onnx"


@pytest.fixture
def start(context, path):
    """Opens a session, checks its runs, and gives the counts of executables that it compiled and that it found."""

    def start(*all_feeds, tolerance=1e-4, on=context, **options):
        with Session(path, on, **options) as session:
            for feeds in all_feeds or [rows(5)]:
                got = session.run(feeds)
                for name, wanted in oracle(str(path))(feeds).items():
                    np.testing.assert_allclose(got[name], wanted, atol=tolerance)
            engine = internals(session)[1]
            return engine.compiled, engine.restored

    return start


def cached(pattern="*.*"):
    return sorted(ExecutableCache().folder.rglob(pattern))


def test_a_restart_traces_nothing_and_packs_nothing_in_any_order(start, monkeypatch):
    assert start(rows(1), rows(5), rows(20)) == (3, 0)
    monkeypatch.setattr("clinfer.compiler.compiler.Tracer", None)
    monkeypatch.setattr("clinfer.graph.Constant.array", None)
    monkeypatch.setattr(cache, "PIECE", 20_000)
    assert start(rows(33), rows(1), rows(2), rows(9)) == (0, 3)


def test_a_size_class_that_is_new_shares_the_weights_of_a_cached_one(start, context, path):
    with Session(path, context) as session:
        session.run(rows(20)), session.run(rows(100))
        together = internals(session)[1].resources.weight_bytes
    ExecutableCache().clear()
    start(rows(20))
    with Session(path, context) as session:
        session.run(rows(20)), session.run(rows(100))
        engine = internals(session)[1]
        assert (engine.compiled, engine.restored, engine.resources.weight_bytes) == (1, 1, together)


def test_a_new_size_class_takes_its_weights_from_the_cache_unless_they_are_damaged(start, monkeypatch):
    start = functools.partial(start, family="cpu")  # The schedules of a GPU's two classes want different layouts.
    start(rows(20))
    (file,) = cached("*.weights")
    with monkeypatch.context() as patch:
        patch.setattr("clinfer.kernels.packing.Panels.pack", None)
        assert start(rows(100)) == (1, 0)
    cached("*.head")[0].unlink(), cached("*.head")[0].unlink()
    file.write_bytes(DAMAGE["altered"](file.read_bytes()))
    assert [start(rows(100)), start(rows(100))] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("full", [False, True])
def test_a_table_goes_in_pieces_and_by_threads_whether_or_not_the_disk_takes_it(start, path, monkeypatch, full):
    b = OnnxBuilder()
    ids = b.feed(np.arange(0, 301, 3))
    path.write_bytes(b.model(b.node("Add", *(b.node("Gather", b.normal(301, 64), ids) for _ in range(2)))))
    for name in "graph.constant.SPAN", "formats.onnx.tensors.SPAN", "runtime.weights._WORTH_A_THREAD":
        monkeypatch.setattr(f"clinfer.{name}", 5000)
    if full:
        monkeypatch.setattr(cache, "replacing", lambda path: open("/dev/full", "wb"))  # noqa: SIM115
    counts = [start(b.feeds, precision="fp16", tolerance=0.01) for _ in range(2)]
    assert counts == [(1, 0), (1, 0) if full else (0, 1)]


def test_another_process_finds_every_stage(start, context, path):
    path.write_bytes(stored_models.staged())
    assert start(rows(5)) == (3, 0)
    script = f"""if True:
        import clinfer, numpy as np
        session = clinfer.Session({str(path)!r}, {context.device.index})
        session.run({{"x0": np.full((7, 96), 2, "f4")}})
        engine = clinfer.session.internals(session)[1]
        print(engine.compiled, engine.restored)"""
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert said.split() == [b"0", b"3"]


@pytest.mark.parametrize("lost", range(3))
def test_a_stage_is_compiled_between_others_that_are_cached(start, path, lost):
    path.write_bytes(stored_models.staged())
    start(rows(5))
    cached("*.head")[lost].unlink()
    assert start(rows(7, seed=2)) == (1, 2)
    assert start(rows(6)) == (0, 3)
    assert start(rows(20)) == (1, 2)


def test_loops_branches_and_constants_for_the_host_outlast_the_cache(start, context, path):
    path.write_bytes(stored_models.controlled())
    start()
    with Session(path, context) as session:
        session.run(rows(5))
        ExecutableCache().clear()
        got = session.run(rows(3))
        assert internals(session)[1].compiled == 0
    for name, wanted in oracle(str(path))(rows(3)).items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-4)


def test_packed_weights_are_one_file_for_all_size_classes(start, path, monkeypatch):
    random = np.random.default_rng(0)
    model = onnx.load_from_string(
        parsed("""m (float[rows, 96] x0) => (float[rows, 640] y) {
            y = com.microsoft.MatMulNBits <K = 96, N = 640, bits = 4, block_size = 32> (x0, codes, scales)
        }""")
    )
    stored = {"codes": random.integers(0, 256, (640, 3, 16), "u1"), "scales": random.random(1920, "f4") / 50}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in stored.items())
    onnx.save(model, path)
    assert start(rows(1)) == (1, 0)
    monkeypatch.setattr("clinfer.kernels.layouts.BlockLayout.pack", None)
    assert [start(rows(20)), start(rows(1), rows(30))] == [(1, 0), (0, 2)]
    assert len(cached("*.weights")) == 1


def test_images_are_kept_too(start, path):
    b = OnnxBuilder()
    path.write_bytes(b.model(b.node("Conv", b.floats(1, 32, 9, 9), b.normal(32, 32, 3, 3) / 10)))
    assert [start(b.feeds, family="mobile") for _ in range(2)] == [(1, 0), (0, 1)]


def test_a_function_body_has_the_same_names_whatever_was_traced_before(path):
    b = OnnxBuilder()
    x = b.floats(2, 3)
    model = b.model(b.node("Mish", x), b.node("Mish", x))
    names = []
    for order in (0, 1), (1, 0):
        part = load_model(model).start
        nodes = part.frames[0][0].nodes
        names.append({at: part.library.body(nodes[at], ((np.dtype("f4"), 2),)).name for at in order})
    assert names[0] == names[1] and names[0][0] != names[0][1]


@pytest.fixture(params=[False, True], ids=["by contents", "by stamp"])
def large_and_settled(request, monkeypatch):
    """Only one number changes in these tests, which samples would miss."""
    monkeypatch.setattr("clinfer.formats.origin._PIECE", 1000)
    monkeypatch.setattr("clinfer.formats.origin._SAMPLE", 1)
    if request.param:
        monkeypatch.setattr(cache, "PIECE", 1000)
        monkeypatch.setattr(files, "_SETTLED_NS", 0)


@pytest.mark.parametrize("external", [False, True])
def test_a_weight_that_changes_in_place_is_noticed(start, path, external, large_and_settled):
    model = onnx.load(path)
    first = model.graph.initializer[0].raw_data[400:416]
    onnx.save(model, path, save_as_external_data=external, location="data")
    changed = path.with_name("data") if external else path
    assert [start(), start()] == [(1, 0), (0, 1)]
    status = changed.stat()
    changed.write_bytes(changed.read_bytes().replace(first, np.full(4, 9, "f4").tobytes()))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start() == (1, 0)


def test_a_settled_file_is_not_read_again_and_a_copy_is_the_same_model(start, path, monkeypatch):
    monkeypatch.setattr(cache, "PIECE", 1000)
    start()
    assert not cached("*.stamp")  # It was written just now.
    monkeypatch.setattr(files, "_SETTLED_NS", 0)
    os.replace(shutil.copy(path, path.with_name("copy")), path)
    assert start() == (0, 1)
    monkeypatch.setattr(Origin, "digest", None)
    assert start() == (0, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        {"precision": "fp16", "keep_fp32": ["product"]},
        {"backends": ["layered"]},
        {"family": "mobile"},
        {"reuse_tensors": False},
        {"chain_kernels": False},
        {"dims": {"rows": 5}},
        {"dims": {"rows": (5, 6)}},
    ],
    ids=str,
)
def test_each_option_has_executables_of_its_own(start, options):
    start(**({"precision": "fp16", "tolerance": 0.1} if "keep_fp32" in options else {}))
    tolerance = 0.1 if "precision" in options else 1e-4
    assert [start(tolerance=tolerance, **options) for _ in range(2)] == [(1, 0), (0, 1)]


def test_another_target_has_executables_of_its_own(start, context):
    start()
    with Context(dataclasses.replace(context.device, max_allocation=1 << 20)) as smaller:
        assert start(on=smaller) == (1, 0)


def test_an_optional_input_that_is_given_is_not_taken_from_the_file(start, path):
    model = onnx.load(path)
    model.graph.input.append(helper.make_tensor_value_info("c1", onnx.TensorProto.FLOAT, [128]))
    onnx.save(model, path)
    given = rows(5) | {"c1": np.ones(128, "f4")}
    assert [start(), start(given), start(given, rows(5))] == [(1, 0), (1, 0), (0, 2)]


def test_a_change_to_the_source_is_noticed(start, monkeypatch, tmp_path):
    source = tmp_path / "package" / "kernels" / "map.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(software, "PACKAGE", tmp_path / "package")
    assert software.fingerprint() is None
    for text, counts in ("a = 1", (1, 0)), ("a = 1", (0, 1)), ("a = 2", (1, 0)):
        source.write_text(text)
        monkeypatch.setattr(software, "FINGERPRINT", software.fingerprint())
        assert start() == counts
    source.write_text("a = 3")  # An upgrade under a running process.
    assert [start(rows(1)), start(rows(1))] == [(1, 0), (1, 0)]


def test_tuned_schedules_choose_the_executable_and_are_counted(context, path, tmp_path):
    def opened(choice):
        name = table.task_id(key, context.device.identity)
        row = table.result_row(name, table.StoredResult(Choice((1, 1, 1), choice), "rapid"), 1, 1, "") if choice else ""
        (tmp_path / "tuning.csv").write_text(row)
        with Session(path, context, tuning_file=tmp_path / "tuning.csv") as session:
            session.run(rows(5))
            engine, tuner = internals(session)[1], session.tuner
            (dispatch,) = engine.runner.executors()[0].executable.dispatches()
            return engine.restored, dispatch.work.schedule, tuner.hits, tuner.misses, tuner.unused_rows

    with Session(path, context) as session:
        _, engine, entry = internals(session)
        compilation, target = engine.compile(entry, rows(5)), engine.compiler.target
    (kernel,), (scheduled,) = compilation.partition.each_kernel(), compilation.scheduled.values()
    computation, default, key = kernel.computation, scheduled.schedule, tuning_key(kernel.computation, target)
    other = next(x for x in default.alternatives(computation, target) if x != default and x.fits(computation, target))
    wanted = {"": (str(default), 0, 1, 0), str(other): (str(other), 1, 0, 0), "nonsense": (str(default), 0, 1, 1)}
    for restored in 0, 1:
        assert {choice: opened(choice) for choice in wanted} == {k: (restored, *each) for k, each in wanted.items()}


def test_tuning_and_comparing_get_compilations(start, context, path, tmp_path, monkeypatch):
    start(reuse_tensors=False)
    with Session(path, context, reuse_tensors=False) as session:
        session.run(rows(5))
        assert internals(session)[1].restored == 1
        assert RunTrace(session, rows(5)).stored
    asked = []
    monkeypatch.setattr("clinfer.tuning.Tuner._tune", lambda _, x, confirm: asked.extend(x) or [])
    assert start(reuse_tensors=False, tuning="rapid", tuning_file=tmp_path / "tuning.csv") == (1, 0)
    assert len(asked) == 1


def test_a_profile_and_a_fallback_are_told_as_before(context, path, caplog, monkeypatch):
    path.write_bytes(stored_models.controlled())
    target_for, told = recognition.target_for, []
    monkeypatch.setattr(
        "clinfer.targets.recognition.target_for",
        lambda *a, **k: dataclasses.replace(target_for(*a, **k), doubles=False),
    )
    for restored in 0, 1:
        caplog.clear()
        with Session(path, context) as session:
            spans = [(x.operator, x.layers, x.shape, x.flops) for x in session.profile(rows(5)).kernels]
            assert internals(session)[1].restored == restored
        told.append((repr(spans), caplog.messages))
    assert told[0] == told[1] and "running on the host" in told[0][1][0]
    with Session(path, context, backends=["fused"]) as session, pytest.raises(UnsupportedError):
        session.run(rows(5))


DAMAGE = {
    "cut": lambda data: data[:-9],
    "empty": lambda data: b"",
    "altered": lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :],
}


@pytest.mark.parametrize("damage", [*DAMAGE, "missing"])
def test_each_damaged_file_is_made_again(start, damage):
    start()
    assert {each.suffix for each in cached()} == {".head", ".body", ".weights", ".outline"}
    for file in cached():
        file.unlink() if damage == "missing" else file.write_bytes(DAMAGE[damage](file.read_bytes()))
        assert [start(), start()] == [(0, 1) if file.suffix == ".outline" else (1, 0), (0, 1)], file


@pytest.mark.slow
def test_processes_fill_read_and_clear_it_at_once(start, context, path):
    start(rows(5), rows(20))
    np.savez(path.with_name("wanted"), x=rows(20)["x0"])
    script = f"""if True:
        import clinfer, hashlib, random, sys, numpy as np
        from clinfer.engine.cache import ExecutableCache
        x, chance, seen = np.load({str(path.with_name("wanted.npz"))!r})["x"], random.Random(sys.argv[1]), set()
        with clinfer.opencl.Context({context.device.index}) as context:
            for _ in range(30):
                with clinfer.Session({str(path)!r}, context) as session:
                    results = {{n: session.run({{"x0": x[:n]}}).popitem()[1] for n in chance.sample([5, 20], 2)}}
                seen.add(hashlib.sha256(results[5].tobytes() + results[20].tobytes()).hexdigest())
                if chance.random() < 0.3:
                    ExecutableCache().clear()
        print(*seen)"""
    children = [subprocess.Popen([sys.executable, "-c", script, seed], stdout=subprocess.PIPE) for seed in "123"]
    said = [child.communicate()[0].split() for child in children]
    assert len(said[0]) == 1 and said == [said[0]] * 3


def test_weights_under_the_name_of_others_are_refused(start, path):
    b = OnnxBuilder()
    x = b.floats(5, 96)
    path.write_bytes(b.model(b.node("MatMul", b.node("Tanh", b.node("MatMul", x, b.normal(96, 96))), b.normal(96, 96))))
    start()
    shutil.copy(*cached("*.weights"))
    assert start() == (1, 0)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_still_read(start, monkeypatch, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    start()
    before = cached()
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [start(), start(rows(1)), start(rows(1))] == [(0, 1), (1, 0), (1, 0)]
    assert cached() == before


def test_the_model_that_was_used_longest_ago_goes_first(start, path, monkeypatch):
    start()
    limit = ExecutableCache().usage().nbytes * 5 // 2
    monkeypatch.setattr(cache, "MAX_BYTES", limit)
    monkeypatch.setattr("clinfer.engine.archive.PIECE", limit // 5)
    found = []
    for seed in 1, 0, 2, 0, 1:
        path.write_bytes(stored_models.layer(seed))
        found.append(start()[1])
        assert ExecutableCache().usage().nbytes <= limit
    assert found == [0, 1, 0, 1, 0]


def test_a_model_that_would_fill_the_disk_is_not_kept(start, monkeypatch):
    usage = shutil.disk_usage(Path.cwd())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=20 << 20))
    monkeypatch.setattr(cache, "DISK_SHARE", 1000)
    assert start() == (1, 0) and not cached()


def test_a_pinned_dimension_keeps_only_so_many_executables(start, monkeypatch):
    monkeypatch.setattr("clinfer.engine.archive.MOST_VARIANTS", 2)
    start(rows(1), rows(5), rows(20))
    assert len(cached("*.head")) == len(cached("*.body")) == 2


def test_weights_go_only_where_the_user_could_expect_them(start, context, path, tmp_path):
    with Session(path.read_bytes(), context) as session:
        session.run(rows(5))
    own = ProgramCache(shutil.copytree(ProgramCache().folder, tmp_path / "own"))
    for option, counts in (None, (1, 0)), (ProgramCache(own.folder, 1 << 20), (1, 0)), (own, (0, 1)):
        with Context(context.device, cache=option) as other:
            assert [start(on=other), start(on=other)] == [(1, 0), counts]
    own.clear()
    assert not cached() and not [*own.folder.iterdir()]
    path.chmod(0o600)
    start()
    assert [each.stat().st_mode & 0o077 for each in ExecutableCache().folder.iterdir()] == [0]


def test_state_is_part_of_the_key_and_prepare_leaves_it_alone(context, path):
    path.write_bytes(
        parsed("""total (float[1, 8] x, float[past_length, 8] past) => (float[1, 8] y, float[length, 8] present) {
            present = Concat <axis = 0> (past, x)
            first = Constant <value_ints = [0]> ()
            y = ReduceSum (present, first)
        }""")
    )
    steps, dims = OnnxBuilder().normal(5, 1, 8), {"past_length": (0, 20)}
    with Session(path, context, dims=dims) as session:
        session.prepare()
    for restart in False, True:
        with Session(path, context, dims=dims, state="auto") as session:
            for count, step in enumerate(steps, 1):
                np.testing.assert_allclose(session.run({"x": step})["y"], steps[:count].sum(0), atol=1e-5)
                session.prepare()
                np.testing.assert_array_equal(session.get_state()["past"], steps[:count, 0])
            engine = internals(session)[1]
            assert (bool(engine.compiled), bool(engine.restored)) == (not restart, restart)
            assert any(Cache in map(type, each.executable.buffers) for each in engine.runner.executors())


def test_signatures_have_executables_of_their_own(context, path):
    writer, x = ModelWriter(), rows(5)["x0"]
    for name, graph in ("NEG", writer.main), ("ABS", writer.subgraph()):
        given = graph.input("x", [5, 96])
        graph.output(result := graph.apply(name, [given]))
        graph.signature(name, {"x": given}, {"y": result})
    path.write_bytes(writer.bytes())
    for restored in 0, 1:
        for name, wanted in ("NEG", -x), ("ABS", abs(x)):
            with Session(path, context, signature=name) as session:
                np.testing.assert_array_equal(session.run({"x": x})["y"], wanted)
                assert internals(session)[1].restored == restored


def test_tflite_variables_start_and_go_on_alike_after_a_restart(context, path):
    path.write_bytes(model := streaming_convolutions(windows=(5, 9)))
    for counts in (1, 0), (0, 1):
        with Session(path, context) as session:
            assert_streams_alike(session, model)
            engine = internals(session)[1]
            assert (engine.compiled, engine.restored) == counts


def test_prepare_after_a_restart_compiles_nothing(context, path, monkeypatch):
    for compiled in 3, 0:
        with Session(path, context, dims={"rows": (1, 20)}) as session:
            session.prepare()
            assert internals(session)[1].compiled == compiled
        monkeypatch.setattr(Compiler, "compile", None)


def test_a_warm_start_parses_the_model_only_when_a_shape_misses(start, path, monkeypatch):
    path.write_bytes(stored_models.staged())
    start(rows(5))
    parse, parsed = opening.parse_model, []
    monkeypatch.setattr(opening, "parse_model", lambda *arguments: parsed.append(1) or parse(*arguments))
    assert (start(rows(6)), parsed) == ((0, 3), [])
    assert (start(rows(6), rows(20), rows(100)), parsed) == ((2, 3), [1])
