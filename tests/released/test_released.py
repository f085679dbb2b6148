"""What a release offered still works. Each folder here records one; `pin.py` writes it, and nothing edits it."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from core.onnx_builder import oracle
from released import command_surface, python_surface, tuned_model

from clinfer import Session
from clinfer.opencl import Device

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/python.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def recorded(release, name):
    return json.loads((release / name).read_text(encoding="utf-8"))


def test_python_interface(release):
    assert python_surface.breaks(recorded(release, "python.json"), python_surface.describe()) == []


def test_commands_and_flags(release):
    assert python_surface.breaks(recorded(release, "commands.json"), command_surface.describe()) == []


def reports():
    for folder in RELEASES:
        for line in recorded(folder, "reports.json"):
            slow = line.startswith(("doctor", "selftest", "tune"))
            yield pytest.param(folder, line, id=f"{folder.name} {line}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(("folder", "line"), list(reports()))
def test_json_keys(folder, line, tmp_path):
    assert set(recorded(folder, "reports.json")[line]) - set(command_surface.report_keys(line, tmp_path)) == set()


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: 0, False),
        (lambda a, b=1, c=2: 0, False),
        (lambda a=0, b=1, *more, c=2, **others: 0, False),
        (lambda a, *, c=2: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, True),
        (lambda a, b=1, /, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1, *, c=2, new: 0, True),
        (lambda renamed, b=1, *, c=2: 0, True),
        (None, True),
    ],
)
def test_additions_pass_and_all_else_fails(later, broken):
    released = python_surface.entries("f", lambda a, b=1, *, c=2: 0)
    assert bool(python_surface.breaks(released, python_surface.entries("f", later))) == broken
    assert python_surface.breaks(released, {}) == ["f is gone"]


@pytest.fixture
def tuning_file(release, tmp_path, monkeypatch):
    """A copy of the release's, with every device under the name of the one that was tuned."""
    identity, tuned = Device.identity.fget, recorded(release, "device.json")
    monkeypatch.setattr(Device, "identity", property(lambda device: identity(dataclasses.replace(device, **tuned))))
    return Path(shutil.copy(release / "tuning.csv", tmp_path))


def rows_of(file):
    return [line.split(";") for line in file.read_text(encoding="utf-8").splitlines()[1:]]


def test_every_row_of_the_tuning_file_is_still_used(tuning_file, context_on):
    before, rows = tuning_file.read_bytes(), rows_of(tuning_file)
    model, feeds = tuned_model.model_and_feeds()
    unused, schedules = {row[0] for row in rows}, []
    for family, precision in tuned_model.CONFIGURATIONS:
        options = {"tuning": "rapid", "tuning_file": tuning_file, "family": family}
        with Session(model, context_on("cpu"), precision, **options) as session:
            assert session.tuner.unused_rows == len(rows)
            got, kernels = session.run(feeds), session.profile(feeds).kernels
            assert not session.tuner.misses and all(each.tuned for each in kernels)
            unused &= set(session.tuner.unused_ids)
        schedules += [set(each.schedule.split()) for each in kernels]
        for name, wanted in oracle(model)(feeds).items():
            error = np.linalg.norm(got[name] - wanted) / np.linalg.norm(wanted)
            assert error < (1e-2 if precision == "fp16" else 1e-5)
    assert not unused and tuning_file.read_bytes() == before
    # A later release may add fields to a schedule.
    assert [row for row in rows if not any(set(row[4].split()) <= each for each in schedules)] == []


def test_rows_for_exact_shapes_are_hits_when_dims_pins_those_shapes(tuning_file, context_on):
    content, feeds = tuned_model.model_and_feeds()
    model, dims = onnx.load_from_string(content), {}
    for info, axis in ((0, 2), (0, 3), (1, 0)):
        extent = model.graph.input[info].type.tensor_type.shape.dim[axis]
        dims[f"extent{info}{axis}"], extent.dim_param = extent.dim_value, f"extent{info}{axis}"
    with Session(model.SerializeToString(), context_on("cpu"), tuning_file=tuning_file, dims=dims) as session:
        assert all(each.tuned for each in session.profile(feeds).kernels)
        assert session.tuner.hits and not session.tuner.misses


def test_a_row_with_an_unknown_schedule_is_kept_as_a_miss_until_tuned_again(tuning_file, context_on):
    text = tuning_file.read_text(encoding="utf-8").replace(";rapid;", ";exhaustive;")
    text = text.replace(";reduction ", ";retired ").replace(";map ", ";map retired=2 ")
    tuning_file.write_text(text, encoding="utf-8")
    before, (model, feeds) = rows_of(tuning_file), tuned_model.model_and_feeds()

    def run(**options):
        with Session(model, context_on("cpu"), tuning_file=tuning_file, **options) as session:
            for name, wanted in oracle(model)(feeds).items():
                np.testing.assert_allclose(session.run(feeds)[name], wanted, rtol=1e-4, atol=1e-6)
            return session.tuner.misses, sum(not each.tuned for each in session.profile(feeds).kernels)

    assert run() == (2, 2)
    # So small a budget is spent on one kernel, and the other's row goes through the save.
    for left in (1, 0):
        assert run(tuning="rapid", tuning_budget=1e-6) == (left, left)
        after = rows_of(tuning_file)
        assert sorted(row[0] for row in after) == sorted(row[0] for row in before)
        gone = [row[4] for row in before if row not in after]
        assert len(gone) == 2 - left and all("retired" in each for each in gone)
