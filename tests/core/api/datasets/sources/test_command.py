"""The manual's examples, through the command."""

import shlex
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from click.testing import CliRunner

from arrayfs import DatasetReader, Media, VersionedDataset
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


def test_a_rebuild_follows_pictures_that_were_deleted_or_moved(tmp_path):
    fill(tmp_path / "photos", {"cat/a.jpg": b"a", "cat/b.jpg": b"b", "dog/c.jpg": b"c"})
    run("arrayfs dataset build d --from photos")
    (tmp_path / "photos/cat/a.jpg").unlink()
    (tmp_path / "photos/cat/b.jpg").rename(tmp_path / "photos/dog/b.jpg")
    run("arrayfs dataset build d --from photos")
    assert list(rows("d")) == ["dog/b.jpg", "dog/c.jpg"]


@pytest.mark.parametrize(("flag", "names"), [("", "ac"), ("--append", "abcac")])
def test_a_second_table(tmp_path, flag, names):
    fill(tmp_path, {"1.csv": "a\nb\nc\n", "2.csv": "a\nc\n"})
    for name in "1.csv", "2.csv":
        run(f"arrayfs dataset build d --from {name} --no-header {flag}")
    assert rows("d") == {key: {"column_1": name} for key, name in enumerate(names)}


def test_appending_changes_no_row(tmp_path):
    fill(tmp_path, {"1.csv": "id,n\na,1\n", "2.csv": "id,n\nb,2\n", "3.csv": "id,n\nc,3\nb,4\n"})
    for name in "1.csv", "2.csv":
        run(f"arrayfs dataset build d --from {name} --key id --append")
    with pytest.raises(ArrayfsError, match="the key 'b' already"):
        run("arrayfs dataset build d --from 3.csv --key id --append")
    assert [row["n"] for row in rows("d").values()] == ["1", "2"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_lists_of_narrow_floats_keep_their_type(dtype):
    values = np.linspace(0, 1, 6, dtype=dtype)
    items = pa.array(values)
    pairs = pa.FixedSizeListArray.from_arrays(items, 2)
    lists = pa.ListArray.from_arrays([0, 2, 6], items)
    columns = {
        "list": lists,
        "nested": pa.ListArray.from_arrays([0, 0, 3], pairs),
        "struct": pa.StructArray.from_arrays([lists], ["inner"]),
        "gaps": pa.array([None, [0.5, None]], pa.list_(pa.float32())),
        "ragged": pa.array([[None], [[0.5], []]], pa.list_(pa.list_(pa.float32()))),
    }
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
    run("arrayfs dataset build d --from t.parquet")
    first, second = DatasetReader("d")
    for found, expected in [
        (first["list"], values[:2]),
        (first["nested"], values[:0]),
        (second["list"], values[2:]),
        (second["nested"], values.reshape(3, 2)),
    ]:
        np.testing.assert_array_equal(found, expected, strict=True)
    assert second["struct"] == {"inner": values[2:].tolist()}
    assert (first["gaps"], second["gaps"]) == (None, [0.5, None])
    assert (first["ragged"], second["ragged"]) == ([None], [[0.5], []])
