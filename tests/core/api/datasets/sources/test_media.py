"""Folders of media, here and in a store."""

import gzip
import json
import os
import random
import unicodedata

import pyarrow as pa
import pyarrow.parquet
import pytest

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.core.datasets.values import Link, Media
from arrayfs.core.stores.sources import Access
from tests.core.api.datasets.sources.support import Read, fill

CLEAN = {
    "chats/é.jpg": b"one",
    "chats/é.txt": "Un été\nchaud",
    "007/b.wav": b"two",
    "top.mp4": b"three",
    "metadata.csv": "file_name,id\nchats/é.jpg,007\n007/b.wav,2\n",
}
ROWS = {
    "007/b.wav": {"file": Media(b"two", "wav"), "label": "007", "id": "2"},
    "chats/é.jpg": {
        "file": Media(b"one", "jpg"),
        "label": "chats",
        "caption": "Un été\nchaud",
        "id": "007",
    },
    "top.mp4": {"file": Media(b"three", "mp4")},
}
ROWS = {key: row | {"file_name": key} for key, row in ROWS.items()}
LITTER = [".DS_Store", "chats/._é.jpg", "Thumbs.db", "__MACOSX/x.jpg", ".git/y.png", "desktop.ini"]
LINES = [{"file_name": "./chats/é.jpg", "id": "007"}, {"file_name": "007/b.wav", "id": "2"}]
SAVED = {
    "clean": {},
    "litter": dict.fromkeys(LITTER, b"x"),
    "mac": {"chats/é.jpg": None, unicodedata.normalize("NFD", "chats/é.jpg"): b"one"},
    "windows": {
        "chats/é.txt": None,
        "chats/é.TXT": "Un été\r\nchaud\r\n".encode("utf-16"),
        "metadata.csv": None,
        "Metadata.CSV": "\ufeffFile Name ;id\r\nchats\\É.JPG;007\r\n;\r\n007\\b.wav ;2\r\n",
    },
    "jsonl": {"metadata.csv": None, "metadata.jsonl": "\n".join(map(json.dumps, LINES))},
    "nested metadata": {
        "metadata.csv": "file_name,id\n007/b.wav,2\n",
        "chats/metadata.csv": "file_name,id\né.jpg,007\n",
    },
}


def folder(root, changes):
    return fill(root, {name: data for name, data in (CLEAN | changes).items() if data is not None})


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_folder_reads_like_a_clean_one(tmp_path, form):
    read = Read(folder(tmp_path, SAVED[form]))
    assert (read.pairs, read.total, read.warnings) == (list(ROWS.items()), 3, [])


def test_suffixes_in_any_case_and_links_that_loop(tmp_path):
    fill(tmp_path, {"a/x.JPEG": b"1", "a/x.JPEG.txt": "hi", "a/y.Png": b"2"})
    (tmp_path / "a/up").symlink_to("..")
    assert Read(tmp_path, labels=False).rows == [
        {"file": Media(b"1", "jpg"), "file_name": "a/x.JPEG", "caption": "hi"},
        {"file": Media(b"2", "png"), "file_name": "a/y.Png"},
    ]


def test_what_is_left_out_or_overruled_is_told(tmp_path):
    table = "file_name,label\ngone.jpg,x\n007/b.wav,bark\nchats/é.jpg,\n"
    read = Read(folder(tmp_path, {"metadata.csv": table, "a.pdf": b"", "lone.txt": "x"}))
    assert [row.get("label") for row in read.rows] == ["bark", "chats", None]
    assert "metadata.csv, line 2: there is no file 'gone.jpg'" in read.said
    assert "'a.pdf', 'lone.txt'" in read.said
    assert "'bark' rather than '007'" in read.said


def test_metadata_names_further_files(tmp_path):
    files = {"a.dcm": b"1", "a_mask.png": b"2"}
    table = "file_name,mask_file_name\na.dcm,a_mask.png\n"
    [row] = Read(fill(tmp_path, files | {"metadata.csv": table})).rows
    assert (row["file"], row["mask"]) == (Media(b"1", "dcm"), Media(b"2", "png", mask=True))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata.jsonl": "{}"}, "metadata.csv lies beside it"),
        ({"metadata.csv": "name,id\ntop.mp4,1\n"}, "line 2: no column 'file_name'"),
        ({"metadata.csv": "file_name,id\ntop.mp4,1\n./top.mp4,2\n"}, "line 3: .* already.*line 2"),
        ({"metadata.csv": "file_name,id\n,1\n"}, "line 2: file_name is ''"),
        ({"metadata.csv": "file_name,id\nb.wav,1\n"}, "line 2: there is no file 'b.wav', nor any"),
        ({"metadata.csv": "file_name,id\n../x.jpg,1\n"}, "line 2: .*not a relative path"),
        ({"metadata.csv": "file_name,file\ntop.mp4,1\n"}, "line 2: 'file' is the column"),
        ({unicodedata.normalize("NFD", "chats/é.jpg"): b"x"}, "two files have this name"),
        ({os.fsdecode(b"caf\xe9.jpg"): b"x"}, r"caf\\xe9.jpg: its name is not UTF-8"),
        ({"chats/é.TXT": "x"}, "both caption it"),
    ],
)
def test_refusals(tmp_path, changes, cause):
    with pytest.raises(ArrayfsError, match=cause):
        Read(folder(tmp_path, changes))


def test_a_broken_link_is_not_passed_over(tmp_path):
    (folder(tmp_path, {}) / "x.jpg").symlink_to("nowhere")
    with pytest.raises(ArrayfsError, match=r"x\.jpg: a link that leads nowhere"):
        Read(tmp_path)


def test_links_name_the_file_as_it_is_stored(tmp_path):
    row = Read(folder(tmp_path, SAVED["mac"]), link=True).by_key["chats/é.jpg"]
    stored = tmp_path / unicodedata.normalize("NFD", "chats/é.jpg")
    assert row == ROWS["chats/é.jpg"] | {"file": Media(Link(str(stored), 0, 3), "jpg")}


def test_in_a_store(gcs, tmp_path):
    access = Access(anonymous=True, endpoint=gcs.url)
    folder(gcs.root / "pets", SAVED["litter"])
    linked = Read(f"{gcs.source}/pets/", access, link=True).by_key
    assert linked["top.mp4"]["file"] == Media(Link(f"{gcs.source}/pets/top.mp4", 0, 5))
    assert set(gcs.reads()) == {"pets/metadata.csv", "pets/chats/é.txt"}
    assert Read(f"{gcs.source}/pets", access).by_key == ROWS

    rows = [{"a": random.Random(n).randbytes(2000).hex(), "b": str(n)} for n in range(1000)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "t", row_group_size=300)
    gcs.put("t.parquet", (tmp_path / "t").read_bytes())
    gcs.put("t.jsonl.gz", gzip.compress("\n".join(map(json.dumps, rows)).encode(), 1))
    for name in ("t.parquet", "t.jsonl.gz"):
        assert Read(f"{gcs.source}/{name}", access).rows == rows
        assert Read(f"{gcs.http_source}/{name}").rows == rows
    with pytest.raises(ArrayfsError, match="nothing: there are no files in it"):
        Read(f"{gcs.source}/nothing", access)


def test_a_content_encoding_is_undone_for_text_but_not_for_media(gcs):
    access = Access(anonymous=True, endpoint=gcs.url)
    gcs.put("d/a.svg", stored := gzip.compress(b"<svg/>"), encoding="gzip")
    gcs.put("d/metadata.csv", gzip.compress(b"file_name,id\na.svg,7\n"), encoding="gzip")
    [row] = Read(f"{gcs.source}/d", access).rows
    assert (row["file"], row["id"]) == (Media(stored, "svg"), "7")


def test_each_file_in_a_store_is_fetched_once_and_a_later_build_sees_changes(gcs):
    access = Access(anonymous=True, endpoint=gcs.url)
    for content in (b"old", b"newer"):
        files = {f"d/{n % 3}/{n}.jpg": content * n for n in range(1, 150)}
        fill(gcs.root, files)
        gcs.log()
        rows = Read(f"{gcs.source}/d", access).by_key
        assert {f"d/{key}": row["file"].data for key, row in rows.items()} == files
        assert sorted(gcs.reads()) == sorted(files)


def test_keys_that_a_mount_cannot_show_are_rows_too(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    files = {"a.jpg": b"file", "a.jpg/b.jpg": b"below", "x" * 300 + ".jpg": b"long"}
    s3.put_all(files, under="d")
    rows = Read(f"{s3.source}/d", Access(endpoint=s3.url)).by_key
    assert {key: row["file"].data for key, row in rows.items()} == files
