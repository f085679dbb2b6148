import hashlib
import random
import subprocess
import sys

import pytest

from clinfer.errors import TuningFileError
from clinfer.tuning import Choice, table
from clinfer.tuning.file import TuningFile

OURS = table.task_id("key", "device")


def row(choice, level="rapid", label="label"):
    return table.result_row(OURS, table.StoredResult(choice, level), 1.0, 2.0, label)


def test_ids_are_part_of_the_format():
    assert "clinfer-" + hashlib.sha256(b"device\0key").hexdigest()[:32] == OURS


@pytest.mark.parametrize("header", ["", "kernel_config_id;lws_x;lws_y;lws_z\r\n"])
def test_arm_compute_librarys_rows_are_kept(tmp_path, header):
    file = TuningFile(tmp_path / "acl tüner.csv")
    file.path.write_bytes(f"\ufeff{header}\r\ngemm_G76_MP10;4;2;1;7\r\n\r\npool_G76;0;0;0".encode())
    choice = Choice((8, 2, 1), " odd; text%20\n é ")
    file.add(row(choice, label="a;b\nc"))
    first, *rows = file.path.read_text().splitlines()
    assert "lws" in first and "clinfer-format=1" in first
    assert rows[:2] == ["gemm_G76_MP10;4;2;1;7", "pool_G76;0;0;0"] and rows[2].startswith(f"{OURS};8;2;1;")
    assert len(rows) == 3 and file.read().entries == {OURS: table.StoredResult(choice, "rapid")}


@pytest.mark.parametrize(
    "bad", [b"id;1;2", b"id;1;x;3", b";1;1;1", b"\xff;1;1;1", f"{OURS};0;1;1".encode(), f"{OURS};1;1;1;;fast".encode()]
)
def test_a_malformed_row_is_named_and_nothing_is_written(tmp_path, bad):
    file, content = TuningFile(tmp_path / "t.csv"), b"id;lws\n\n" + bad
    file.path.write_bytes(content)
    with pytest.raises(TuningFileError, match=r"t\.csv, line 3"):
        file.add(row(Choice((1, 1, 1))))
    assert file.path.read_bytes() == content


def test_a_spreadsheets_blank_rows_and_capitals_load_and_its_quotes_are_blamed_on_their_row():
    assert table.parse(b"ID;LWS_X\n;;;;\na;1;1;1\n", "t.csv").rows == [("a", "a;1;1;1")]
    with pytest.raises(TuningFileError, match="line 2: expected id;x;y;z"):
        table.parse(b'"id";"lws";"clinfer-format=1"\n"a";"1";"1";"1"\n', "t.csv")


def test_a_later_format_is_refused():
    with pytest.raises(TuningFileError, match="format '2'"):
        table.parse(b"id;lws;clinfer-format=2\n", "t.csv")


def test_a_hasty_result_does_not_replace_a_thorough_one(tmp_path):
    file = TuningFile(tmp_path / "t.csv")
    for size, level, kept in [(1, "normal", 1), (2, "rapid", 1), (4, "exhaustive", 4)]:
        file.add(row(Choice((size, 1, 1)), level))
        assert file.read().entries[OURS].choice.group_size[0] == kept
    assert len(file.read().rows) == 1


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "real.csv")
    TuningFile(tmp_path / "link.csv").add("a;1;1;1")
    assert "a;1;1;1" in (tmp_path / "real.csv").read_text()


def test_mutations_load_or_raise_our_error():
    chance = random.Random(0)
    sound = table.Table(rows=[("", row(Choice((8, 2, 1), "rows=4"))), ("", "gemm;1;2;3")]).text().encode()
    for _ in range(10_000):
        content = bytearray(sound)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(content))
            content[at : at + chance.randint(0, 3)] = chance.choice([b"", b";", b"\n", b"0", b"%", chance.randbytes(1)])
        try:
            loaded = table.parse(bytes(content), "t.csv")
        except TuningFileError:
            continue
        assert table.parse(loaded.text().encode(), "t.csv").entries == loaded.entries


def test_processes_killed_while_saving_lose_nothing(tmp_path):
    code = """
import itertools, pathlib, sys
from clinfer.tuning.file import TuningFile
for count in itertools.count():
    TuningFile(pathlib.Path(sys.argv[1])).add(f"{sys.argv[2]}{count};1;1;1")
    print(f"{sys.argv[2]}{count}", flush=True)
"""
    path, saved = tmp_path / "t.csv", []
    writers = [subprocess.Popen([sys.executable, "-c", code, path, name], stdout=subprocess.PIPE) for name in "abc"]
    for writer in writers:
        with writer:
            saved += [writer.stdout.readline().strip() for _ in range(10)]
            writer.kill()
            saved += writer.stdout.read().split()
    assert {name.decode() for name in saved} <= {name for name, _ in TuningFile(path).read().rows}


def test_the_note_of_a_living_process_is_left_alone(tmp_path):
    file = TuningFile(tmp_path / "t.csv")
    with file.note() as leave:
        leave("a;1;1;1")
        with TuningFile(file.path).note():
            assert file.read().rows == []
    assert not list(tmp_path.glob("*trying*"))
