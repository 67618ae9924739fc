"""Hugging Face datasets, from a look-alike of the hub. `datasets` itself wrote the fixtures."""

import io
import wave
from pathlib import Path

import PIL.Image
import pytest

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.core.datasets.values import Link, Media
from arrayfs.core.stores.sources import Access
from tests.core.api.datasets.sources.support import Read, fill
from tests.core.stores.test_hub import (
    FIRST,
    hub,  # noqa: F401 - a fixture
)

FIXTURES = Path(__file__).parent / "fixtures"
CARD = """---
configs:
- config_name: en
  data_dir: en
- config_name: no
  data_files:
  - split: 007
    path: ["no/**/*.jsonl", extra.jsonl]
dataset_info:
- config_name: no
  features:
  - {name: y, dtype: {class_label: {names: {0: neg, 1: pos}}}}
  - {name: picture, dtype: image}
---
"""
SUBSETS = {
    "README.md": CARD,
    "en/train.csv": "a\n007\n",
    "en/my-dev_1.tsv": "a\tb\n1\t2\n",
    "en/contest.csv": "a\n9\n",
    "no/x/y/1.jsonl": '{"y": 1, "picture": "p.png"}',
    "no/x/y/p.png": b"\xff\xd8\xff",
    "extra.jsonl": '{"y": 0}',
}


@pytest.fixture
def from_hub(hub):  # noqa: F811
    def read(files, **options):
        hub.commits[FIRST] = {n: d.encode() if isinstance(d, str) else d for n, d in files.items()}
        return Read("hf://datasets/org/repo", Access(True, hub.url), **options)

    return read


def shade(media):
    assert media.type == "png"
    return PIL.Image.open(io.BytesIO(media.data)).getpixel((0, 0))


@pytest.mark.parametrize("where", ["on the hub", "hub", "saved"])
def test_features_and_splits(from_hub, where):
    if where == "on the hub":
        files = (path for path in (FIXTURES / "hub").rglob("*") if path.is_file())
        read = from_hub(
            {str(p.relative_to(FIXTURES / "hub")): p.read_bytes() for p in files}, split="all"
        )
    else:
        read = Read(FIXTURES / where, split="all")
    keys = ["train/000000000", "train/000000001", "train/000000002", "test/000000000"]
    assert (sorted(read.keys), read.warnings) == (sorted(keys), [])
    for n, key in enumerate(keys):
        row = read.by_key[key]
        assert shade(row["image"]) == n
        assert list(map(shade, row["frames"])) == [n] * n
        assert (row["label"], row["label_name"]) == [(0, "cat"), (1, "007"), (2, "no"), (-1, None)][
            n
        ]
        names = {"category_name": ["no", "cat"]}
        assert row["objects"] == {"category": [2, 0], "area": [0.5, n]} | names
        assert (row["grid"].dtype, row["grid"].tolist()) == ("int16", [[n, 1], [2, 3]])
        with wave.open(io.BytesIO(row["audio"].data)) as sound:
            assert (row["audio"].type, sound.getnframes()) == ("wav", 8)
        assert (row["_hf_subset"], row["_hf_split"]) == ("default", key.partition("/")[0])


def test_one_split_fetches_no_other(from_hub, hub):  # noqa: F811
    files = {"data/a-00000-of-00001.csv": "x\n1\n", "data/b-00000-of-00001.csv": "x\n2\n"}
    assert from_hub(files, split="b").keys == ["b/000000000"]
    assert not [path for path, _ in hub.log if "data/a-" in path]


@pytest.mark.parametrize("name", ["data/{}-{:05}-of-00003", "{}.{}-of-3", "{}/part_{:02}-of-03"])
def test_a_split_that_lacks_a_shard_is_refused(tmp_path, name):
    shards = {"train": (0, 2), "test": (0, 1, 2)}
    fill(
        tmp_path,
        {f"{name.format(split, n)}.csv": f"x\n{n}\n" for split in shards for n in shards[split]},
    )
    assert [row["x"] for row in Read(tmp_path, split="test").rows] == ["0", "1", "2"]
    for split in "train", "all":
        with pytest.raises(ArrayfsError, match=f"lacks 1 of 3 shards: {name.format('train', 1)};"):
            Read(tmp_path, split=split)


def test_a_card_may_choose_some_shards_of_a_series(tmp_path):
    card = "---\nconfigs:\n- data_files: a-1-of-2.csv\n---\n"
    fill(tmp_path, {"README.md": card, "a-0-of-2.csv": "x\n0\n", "a-1-of-2.csv": "x\n1\n"})
    assert [row["x"] for row in Read(tmp_path).rows] == ["1"]


def test_subsets(tmp_path):
    fill(tmp_path, SUBSETS)
    english = Read(tmp_path, subset="en", split="all")
    assert {key: row["a"] for key, row in english.pairs} == {
        "en/train/000000000": "007",
        "en/validation/000000000": "1",
    }
    assert "in no split: 'en/contest.csv'" in english.said
    assert [
        row.get("b") for row in Read(tmp_path, subset="en", split="all", types={"b": "int"}).rows
    ] == [
        2,
        None,
    ]
    first, second = Read(tmp_path, subset="no").rows
    assert (first["y_name"], second["y_name"], first["_hf_split"]) == ("pos", "neg", "007")
    assert first["picture"] == Media(b"\xff\xd8\xff", "jpg")


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {}, "choose a subset with --subset; it has 'en', 'no'"),
        ({}, {"subset": "en"}, "the splits 'validation', 'train'; choose one with --split"),
        ({}, {"subset": "en", "split": "x"}, "no split 'x'; it has 'validation', 'train'"),
        ({"README.md": CARD.replace("extra", "gone")}, {"subset": "no"}, "matches 'gone.jsonl'"),
        ({"README.md": "---\na: b\nc: [\n---"}, {}, r"README.md, line \d: bad card"),
        ({"extra.jsonl": '{"picture": "../p.png"}'}, {"subset": "no"}, "not a relative path"),
    ],
)
def test_refusals(tmp_path, changes, options, cause):
    with pytest.raises(ArrayfsError, match=cause):
        Read(fill(tmp_path, SUBSETS | changes), **options)


def test_a_loading_script_is_not_run(from_hub):
    with pytest.raises(ArrayfsError, match="a loading script is never run"):
        from_hub({"repo.py": "raise SystemExit", "README.md": "Hello"})


def test_media_are_linked_at_their_commit(from_hub):
    files = {"train/cat/a.jpg": b"1", "test/dog/b.jpg": b"22", "banner.png": b"3"}
    read = from_hub(
        files | {"test/metadata.csv": "file_name,n\ndog/b.jpg,1\n"}, link=True, split="all"
    )
    assert read.keys == ["test/dog/b.jpg", "train/cat/a.jpg"]
    assert read.rows[0] == {
        "file": Media(Link(f"hf://datasets/org/repo@{FIRST}/test/dog/b.jpg", 0, 2)),
        "file_name": "test/dog/b.jpg",
        "label": "dog",
        "n": "1",
        "_hf_subset": "default",
        "_hf_split": "test",
    }
    assert "banner.png" in read.said


def test_splits_in_capitals_with_a_plot_beside_them(tmp_path):
    files = {"Train.CSV": "x\n1\n", "Test.csv": "x\n2\n", "plot.png": "x"}
    read = Read(fill(tmp_path / "tables", files), split="all")
    assert {row["_hf_split"]: row["x"] for row in read.rows} == {"train": "1", "test": "2"}
    assert "plot.png" in read.said
    files = {"train_1.jpg": "x", "train_1.json": "{}"}
    assert Read(fill(tmp_path / "sidecars", files)).keys == ["train_1.jpg"]


def test_folders_of_media_are_not_joined_unasked(tmp_path):
    fill(tmp_path, {"train/cat/a.jpg": "1", "val/cat/b.jpg": "2"})
    with pytest.raises(ArrayfsError, match="choose one with --split"):
        Read(tmp_path)
    assert Read(tmp_path, split="val").keys == ["val/cat/b.jpg"]
    assert len(Read(tmp_path, split="all").keys) == 2


def test_a_class_called_train_is_no_split(tmp_path):
    assert len(Read(fill(tmp_path, {"train/a.jpg": "1", "bus/b.jpg": "2"})).keys) == 2
