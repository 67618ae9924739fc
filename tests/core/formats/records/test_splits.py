"""Train and test shards in one folder."""

import bagz
import pytest

import arrayfs
from arrayfs.core.base.errors import BadRequest, Damaged
from arrayfs.core.model.records.splits import named_splits
from tests.core.api.datasets.sources.support import Read, fill
from tests.core.formats.records.support import frame, members
from tests.support.inprocess import open_paths


@pytest.mark.parametrize(
    "expected",
    [
        {"train": ["train"], "test": ["Test.tfrecord"], "validation": ["a_val2.bagz"]},
        {"train": ["dev_set-train-0"], "test": ["dev_set-test-0"]},
        {"train": ["train/test.csv"], "test": ["test/train.csv"]},
        {name: [f"qa-{name}.tfrecord-00000-of-00001"] for name in ("test", "test_hard", "extra")},
    ],
)
def test_names(expected):
    assert named_splits(["contest", *(path for (path,) in expected.values())]) == expected


@pytest.fixture(params=["tfrecord", "bagz"])
def folder(request, tmp_path):
    for name in "train-0", "train-1", "val-0", "more":
        path = tmp_path / f"{name}.{request.param}"
        if request.param == "bagz":
            with bagz.Writer(str(path)) as writer:
                writer.write(name.encode())
        else:
            path.write_bytes(frame(name.encode()))
    return tmp_path


async def test_a_split_must_be_chosen(folder):
    async def values(split):
        return list(members(await paths.read(f"@/split={split}/stream.tar")).values())

    async with open_paths(folder) as paths:
        assert (await paths.info("@"))["splits"] == ["train", "validation", "other"]
        for path in "records", "columns", "stream.tar", "data.jsonl", "split=test":
            with pytest.raises(BadRequest, match="train"):
                await paths.node(f"@/{path}")
        assert await values("train") == [b"train-0", b"train-1"]
        assert await values("val") == await values("validation") == [b"val-0"]
        assert await values("all") == [b"more", b"train-0", b"train-1", b"val-0"]


def test_python_and_builds(folder):
    for read in arrayfs.DatasetReader, Read:
        with pytest.raises(BadRequest, match="split=train"):
            read(folder)
    assert len(arrayfs.DatasetReader(f"{folder}@/split=train")) == 2
    assert Read(folder, split="validation").rows == [{"value": b"val-0"}]
    assert len(Read(folder, split="all").rows) == 4


@pytest.mark.parametrize("suffix", [".tfrecord", ".bagz"])
@pytest.mark.parametrize(
    "names, missing",
    [
        ("00-of-03 02-of-03", "1 of 3 shards: train-01-of-03;"),
        ("1-of-3 3-of-3", "1 of 3 shards: train-2-of-3;"),
        ("0-of-2 2-of-2", "1 of 2 shards: train-1-of-2;"),
        ("0-of-999999999999", "train-5-of-999999999999 and 999,999,999,993 more"),
        ("1-of-2 2-of-2", None),
        ("0-of-2-af 1-of-2-be", None),
    ],
)
async def test_missing_shards_are_named(tmp_path, suffix, names, missing):
    shards = [f"train-{name}{suffix}" for name in names.split()]
    for name in *shards, f"test-0-of-1{suffix}":
        if suffix == ".bagz":
            with bagz.Writer(str(tmp_path / name)) as writer:
                writer.write(b"x")
        else:
            (tmp_path / name).write_bytes(frame(b"x"))
    async with open_paths(tmp_path) as paths:
        for chosen in "@/split=test", f"{shards[0]}@":
            assert (await paths.info(chosen))["length"] == 1
        if missing:
            with pytest.raises(Damaged, match=missing):
                await paths.info("@/split=train")
        else:
            assert (await paths.info("@/split=train"))["length"] == 2


async def test_the_only_split_needs_no_choosing(tmp_path):
    async with open_paths(fill(tmp_path, {"train-0": frame(b"x")})) as paths:
        assert await paths.info("@") == await paths.info("@/split=train")
        with pytest.raises(BadRequest, match="no split 'test'"):
            await paths.info("@/split=test")
