"""Label files in the forms in which they are published."""

import json

import numpy as np
import pytest

from clinfer.cli.labels import read_labels
from clinfer.errors import OptionError

NAMES = ("cat", "tench, Tinca tinca", "horse", "7 up")
SHUFFLED = [(index, NAMES[index]) for index in (2, 0, 3, 1)]


def lines(pattern, pairs=SHUFFLED, header=""):
    return header + "".join(pattern.format(index, name) + "\n" for index, name in pairs)


def names_in(tmp_path, text, suffix=".txt", classes=4):
    path = tmp_path / f"labels{suffix}"
    path.write_text(text)
    return read_labels(path).fitted({"scores": np.zeros((1, classes))}).names


FORMS = {
    "lines": "\n".join(NAMES),
    **{pattern: lines(pattern) for pattern in ("{} {}", "{}  {}", "{}\t{}", "{}:{}", "{}. {}", '{},"{}"', "{}: '{}',")},
    "indexed with blank lines": lines("{} {}\n"),
    "counted from 1": lines("{} {}", [(index + 1, name) for index, name in SHUFFLED]),
    "JSON list": json.dumps(NAMES),
    "JSON list on many lines": json.dumps(NAMES, indent=1),
    "JSON map": json.dumps(dict(SHUFFLED)),
    "JSON map to indices": json.dumps({name: index for index, name in SHUFFLED}),
    "JSON pairs": json.dumps(SHUFFLED),
    "JSON records": json.dumps({"categories": [{"id": index, "name": name} for index, name in SHUFFLED]}),
    "id2label": json.dumps({"hidden_size": 8, "id2label": dict(SHUFFLED)}),
    "imagenet_class_index": json.dumps({index: [f"n0{index}", name] for index, name in SHUFFLED}),
    "Python dictionary": repr(dict(SHUFFLED)),
    "YAMNet": lines('{0},/m/0{0},"{1}"', header="index,mid,display_name\n"),
    "semicolons under a title": lines("{1};{0}", header="Classes;\n;\nClass Name;ID\n"),
    "tabs": lines("{}\t{}", header="label\tname\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_published_forms(tmp_path, form):
    assert names_in(tmp_path, FORMS[form]) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        lines('"{1}"', enumerate(NAMES), "label\n"),
        lines('n0{},"{}"', enumerate(NAMES), "id,name\n"),
        lines('{},"{}"', header=",name\n"),
    ],
)
def test_csv_without_a_named_index(tmp_path, text):
    assert names_in(tmp_path, text, ".csv") == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2", "3"),
        ("1 star", "2 stars", "3 stars", "4 stars"),
        ("0 degrees", "90 degrees", "180 degrees", "270 degrees"),
        ("[PAD]", "[UNK]", "{", "a"),
        ("label", "", "name", "class"),
        ("n01440764 tench", "n01443537 goldfish", "n01484850 shark", "n01491361 tiger shark"),
    ],
)
def test_plain_lines_stay_whole(tmp_path, names):
    assert names_in(tmp_path, "\n".join(names)) == names


def test_classes_that_are_left_out_have_no_name(tmp_path):
    assert names_in(tmp_path, "1 person\n2 car\n4 horse\n", classes=5) == ("", "person", "car", "", "horse")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 cat\n1 dog\n2 cow\n7 horse", "numbers its classes from 0 to 7"),
        ("0 cat\n1 dog\n1 cow\n3 horse", "line 3 gives class 1 a second name"),
        ("0 cat\n1 dog\ncow\n3 horse", "line 3 has 'cow' where the others have a class's index"),
        ('["cat", "dog"', "not valid JSON"),
        ('{"n01": "cat", "n02": "dog"}', "neither indices to names"),
        ('["cat", null]', "has no name"),
        ("[]", "no labels"),
        ("index,name\n0,tench, Tinca tinca", "line 2 has more fields"),
        ("index,name\n0,cat\nx,dog", "line 3 has 'x'"),
    ],
)
def test_the_cause_is_named(tmp_path, text, cause):
    with pytest.raises(OptionError, match=cause):
        names_in(tmp_path, text)
