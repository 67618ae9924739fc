"""`VersionedDataset`, and a version as the reader and the loader see it."""

import json
import math
import pickle
import re

import numpy as np
import pytest

import arrayfs
from arrayfs import Box, DatasetReader, Link, Loader, Media, Polygon, VersionedDataset
from arrayfs.core.api.datasets import row_encoder
from arrayfs.core.datasets.documents import CATALOGUE
from tests.core.datasets.support import commit, contents, differences, picture, stored_bytes
from tests.support.samples import noise

VALUES = {
    "none": None,
    "flag": True,
    "huge": -(1 << 90),
    "text": "007 é\0\U0001f600",
    "long": "é" * 600,
    "bytes": b"\0\xff",
    "blob": noise(3000),
    "empty": Media(b"", "wav"),
    "mask": Media(noise(50), "png", mask=True),
    "boxes": [Box(1, 2.5, 3, 4, "cat")] * 60,
    "line": Polygon([(0, 1), (2, 3)], 7, closed=False),
    "nested": {"a": [1, {"b": None}], 3: [], "frames": [picture(1), picture(2)], "t": "x" * 900},
    "tokens": list(range(1000)),
}


def test_values_come_back_as_they_were_given(tmp_path):
    arrays = {"small": np.arange(3, dtype=">u2"), "large": np.ones((30, 30), np.float32).T}
    with VersionedDataset(tmp_path / "new/d", create=True) as dataset:
        dataset["k"] = VALUES
        dataset[0] = arrays | {"nan": math.nan, "scalar": np.int8(3), "tuple": (1, 2)}
        assert dataset["k"] == VALUES
        assert dataset.commit() == "v0"
    key, row = contents(tmp_path / "new/d").values()
    assert row == VALUES
    assert (math.isnan(key["nan"]), key["scalar"], key["tuple"]) == (True, 3, [1, 2])
    for name, array in arrays.items():
        np.testing.assert_array_equal(key[name], array, strict=True)
    commit(tmp_path / "new/d", {"k": row, 0: key})
    assert differences(tmp_path / "new/d", "v0", "v1") == []


def test_a_change_of_type_is_a_change(tmp_path):
    commit(tmp_path / "d", {0: {"a": 1}, 1: {"a": [1]}, 2: {"a": 0.0}})
    commit(tmp_path / "d", {0: {"a": True}, 1: {"a": [1.0]}, 2: {"a": -0.0}})
    assert [each.columns for each in differences(tmp_path / "d", "v0", "v1")] == [["a"]] * 3


@pytest.mark.parametrize(
    ("key", "row", "words"),
    [
        (1.5, {}, "integer or text"),
        (1 << 63, {}, "64 bits"),
        ("\udc80", {}, "Unicode"),
        (0, [1], "dict of columns"),
        (0, {1: 2}, "name of a column"),
        (0, {"a": {1.5: 2}}, "'a'.*text or an integer"),
        (0, {"a": [object()]}, "'a'.*object cannot"),
        (0, {"a": ["\udc80"]}, "'a'.*Unicode"),
        (0, {"a": np.array([None])}, "'a'.*object"),
        (0, {"a": Media("/no/such.jpg")}, "'a'.*/no/such.jpg"),
        (0, {"a": Link("/no/such")}, "'a'.*/no/such"),
        (0, {"a": Link(__file__, 1 << 30)}, "past the end"),
        (0, {"a": Link("http://me:secret@127.0.0.1:1/x")}, "'http://127.*login"),
    ],
)
def test_a_bad_row_is_refused_at_once_and_harms_no_other(tmp_path, key, row, words):
    with VersionedDataset(tmp_path / "d", create=True) as dataset:
        dataset["good"] = {"a": 1}
        with pytest.raises(arrayfs.ArrayfsError, match=words):
            dataset[key] = row
        assert dict(dataset.items()) == {"good": {"a": 1}}


def test_a_row_is_taken_as_it_is_at_the_call(tmp_path, monkeypatch):
    monkeypatch.setattr(row_encoder, "VOLUME_BYTES", 1000)
    file, items, sizes = tmp_path / "reused.JPEG", [], [10, 5000, 6000, 5000]
    with VersionedDataset(tmp_path / "d", create=True) as dataset:
        for size in sizes:
            file.write_bytes(noise(size))
            items.append(size)
            dataset.append({"file": Media(file), "items": items})
        dataset.commit()
        assert dataset.history()[0]["new_bytes"] == 11010
    assert list(contents(tmp_path / "d").values()) == [
        {"file": Media(noise(size), "jpg"), "items": sizes[: at + 1]}
        for at, size in enumerate(sizes)
    ]


def test_content_is_stored_once_and_one_more_row_costs_little(tmp_path):
    commit(tmp_path / "d", {f"cat/{n}.jpg": {"a": picture(n), "b": picture(n)} for n in range(200)})
    before = stored_bytes(tmp_path / "d")
    assert before < 1.1 * 200 * 2000
    commit(tmp_path / "d", {"cat/50a.jpg": {"a": picture(200), "b": picture(3).data}})
    assert stored_bytes(tmp_path / "d") < 1.02 * before


def test_without_a_commit_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("arrayfs.core.datasets.volumes.VOLUME_BYTES", 3000)
    with VersionedDataset(tmp_path / "d", create=True) as dataset:
        dataset.extend({"a": picture(n)} for n in range(9))
        assert dataset[0] == {"a": picture(0)}
        assert stored_bytes(tmp_path / "d") > 10_000
    assert stored_bytes(tmp_path / "d") == 0
    with pytest.raises(arrayfs.NotFound, match="no versioned dataset"):
        VersionedDataset(tmp_path / "d")


def test_versions_tags_and_info(tmp_path):
    dataset = VersionedDataset(tmp_path / "d", create=True)
    dataset.extend({"n": n} for n in range(5))
    dataset.info["classes"] = ["cat"]
    dataset.commit("first", tags="paper")
    first = dataset.id
    for _, row in dataset.items():
        dataset.append(row)
    with pytest.raises(arrayfs.BadRequest, match="paper is on v0"):
        dataset.commit(tags=["paper"])
    with pytest.raises(arrayfs.BadRequest, match="automatically"):
        dataset.commit(tags=["v7"])
    assert (dataset.commit(), len(dataset), dataset.info) == ("v1", 10, {"classes": ["cat"]})
    assert list(pickle.loads(pickle.dumps(dataset)).keys(3, 6)) == [3, 4, 5]
    for name in "@v0", "@paper", f"@{first[:8]}", "@/version=v0", "@/versions/paper":
        old = VersionedDataset(f"{tmp_path}/d{name}")
        assert (old.version, len(old)) == ("v0", 5)
    with pytest.raises(arrayfs.ReadOnly):
        old.append({})
    with pytest.raises(KeyError):
        del dataset[99]


def test_a_folder_of_other_things_is_not_made_a_dataset(tmp_path):
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(arrayfs.BadRequest, match=r"cat\.jpg"):
        VersionedDataset(tmp_path, create=True)


def test_a_reader_and_its_workers_stay_on_their_version(tmp_path):
    commit(tmp_path / "d", {n: {"n": n, "x": np.full(200, n)} for n in range(8)}, tags=["t"])
    views = ("", "@/shuffle=1", "@/versions/t/slice=2:", "@/version=latest")
    readers = [DatasetReader(f"{tmp_path}/d{view}") for view in views]
    expected = [reader[:]["n"] for reader in readers]
    with VersionedDataset(tmp_path / "d") as dataset:
        dataset.update(3, {"n": -1})
        dataset.commit(tags=["t"], force=True)
    assert [pickle.loads(pickle.dumps(reader))[:]["n"] for reader in readers] == expected
    assert readers[0][5, ["_key"]] == {"_key": 5}
    with Loader(readers[0], 8, shuffle=False, workers=1) as loader:
        batch = next(loader)
    assert batch["n"].tolist() == batch["x"][:, 0].tolist() == list(range(8))


def test_a_newer_format_is_refused(tmp_path):
    commit(tmp_path / "d", {0: {}})
    file = tmp_path / "d" / CATALOGUE
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    for opening in DatasetReader, VersionedDataset:
        with pytest.raises(arrayfs.Damaged, match=re.escape("format version 2")):
            opening(tmp_path / "d")
