"""The manual's examples, through the command."""

import shlex
import sys

import pytest
from click.testing import CliRunner

from arrayfs import Media, VersionedDataset
from arrayfs.core.base.errors import ArrayfsError
from arrayfs.daemon.cli import cli
from tests.core.api.datasets.sources.support import fill
from tests.core.stores.test_hub import (
    FIRST,
    SECOND,
    hub,  # noqa: F401 - a fixture
)
from tests.support.docs import examples

PAGE = "dataset-sources.md"
LARGE = bytes(range(256)) * 20_000


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def run(line):
    result = CliRunner().invoke(cli, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def rows(name, version=None):
    with VersionedDataset(name, version=version) as dataset:
        return dict(dataset.items())


def test_a_folder_by_flags_and_by_dataset_yaml(tmp_path):
    _, _, rest = examples(PAGE, "console")[0].partition("$ cat photos/metadata.csv\n")
    table, _, command = rest.partition("$ ")
    files = {"cats/a.JPG": b"a", "cats/a.txt": "A cat\n", "dogs/b.png": LARGE}
    fill(tmp_path / "photos", files | {"metadata.csv": table})
    run(command)
    cat = {"file": Media(b"a", "jpg"), "label": "cats", "caption": "A cat", "id": "007", "age": 3}
    dog = {"file": Media(LARGE, "png"), "label": "dogs", "id": "012", "age": 5}
    expected = {
        key: row | {"file_name": key} for key, row in [("cats/a.JPG", cat), ("dogs/b.png", dog)]
    }
    assert rows("pets") == expected
    fill(tmp_path, {"dataset.yaml": examples(PAGE, "yaml")[0]})
    run("arrayfs dataset build")
    assert rows("pets", "007") == rows("pets", "1.10") == expected


def test_a_function(tmp_path):
    fill(tmp_path, {"squares.py": examples(PAGE, "python")[0]})
    run(examples(PAGE, "console")[-1].removeprefix("$ "))
    assert rows("squares")["n3"] == {"n": 3, "square": 9}


def test_a_fault_in_the_last_row_publishes_nothing(tmp_path):
    fill(tmp_path, {"good.csv": "id,a\n1,x\n", "bad.csv": "id,a\n1,y\n2,y\n2,z\n"})
    run("arrayfs dataset build d --from good.csv --key id")
    with pytest.raises(ArrayfsError, match=r"bad\.csv, line 4"):
        run("arrayfs dataset build d --from bad.csv --key id")
    assert rows("d") == {"1": {"id": "1", "a": "x"}}


def test_a_warning_is_not_repeated_for_every_file(tmp_path):
    fill(tmp_path / "photos", {f"{n}.jpg": b"" for n in range(20)})
    assert run("arrayfs dataset build d --from photos").stderr.count("the file is empty") == 5


def test_links_into_the_hub_outlive_its_branch(hub):  # noqa: F811
    hub.commits[FIRST] = {"train/cat/é #1.jpg": b"one"}
    flags = f"--anonymous --endpoint {hub.url}"
    run(f"arrayfs dataset build d --from hf://datasets/org/repo --link {flags}")
    hub.refs["main"] = SECOND
    place = f"hf://datasets/org/repo@{FIRST}"
    with VersionedDataset("d", anonymous=True, endpoint=hub.url, allow_links=[place]) as dataset:
        assert dataset.read(dataset["train/cat/é #1.jpg"]["file"]) == b"one"


def test_keys_do_not_depend_on_the_locale(tmp_path, arrayfs):
    fill(tmp_path / "photos", {"é.jpg": b"x", "metadata.csv": "file_name,n\né.jpg,1\n"})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arrayfs("dataset", "build", "d", "--from", "photos", env=ascii_only)
    assert rows("d")["é.jpg"]["n"] == "1"
