"""The checkpoints of the corpus, where it is present."""

import hashlib

import pytest

from arrayfs.core.base.errors import Damaged
from tests.core.formats.checkpoints.helpers import audit, tensors_of
from tests.support import corpus
from tests.support.inprocess import open_paths

SAMPLES = corpus.samples("checkpoints/*")


@corpus.each(SAMPLES)
async def test_a_sample_reads_right(sample):
    inside = sample.expect["checkpoint"] + "@"
    async with open_paths(sample.path) as paths:
        described = await paths.info(inside)
        assert described["kind"] == "checkpoint"
        assert len(described["tensors"]) == sample.expect["count"]
        found = await audit(paths, inside)
        assert not found.faults
        for tensor in sample.expect["tensors"]:
            entry = described["tensors"][tensor["name"]]
            assert (entry["dtype"], entry["shape"]) == (tensor["dtype"], tensor["shape"])
            raw = await paths.read(f"{inside}/{entry['path']}/data.raw")
            assert hashlib.sha256(raw).hexdigest() == tensor["sha256"], tensor["name"]
            assert found.digests[tensor["name"]] == tensor["sha256"]


@corpus.each(SAMPLES)
async def test_a_sample_converts(sample):
    expected = [each for each in sample.expect["tensors"] if each["dtype"] != "complex128"]
    wide = [each["name"] for each in sample.expect["tensors"] if each not in expected]
    view = f"/omit={','.join(wide).replace('/', '%2F')}" if wide else ""
    async with open_paths(sample.path) as paths:
        found = tensors_of(
            await paths.read(f"{sample.expect['checkpoint']}@{view}/data.safetensors")
        )
    for tensor in expected:
        assert found[tensor["name"]]["shape"] == tensor["shape"]
        assert hashlib.sha256(found[tensor["name"]]["data"]).hexdigest() == tensor["sha256"]


WAYS_IN = {
    "tf-partitioned": [
        "model.ckpt-1234@",
        "model.ckpt-1234.data-00001-of-00002@",
        "checkpoint@",
        "@",
    ],
    "tf-saved-model": ["saved@", "saved/variables@", "saved/variables/variables@"],
    "tf-max-shard-size": ["@"],
    "safetensors-sharded": ["@"],
    "orbax-ocdbt-zarr2": ["run/1200@", "run/1200/default/manifest.ocdbt@"],
    "torch-dtypes": ["@"],
}


@corpus.each([sample for sample in SAMPLES if sample.path.name in WAYS_IN])
async def test_every_way_in_gives_the_same_tensors(sample):
    async with open_paths(sample.path) as paths:
        expected = await paths.info(sample.expect["checkpoint"] + "@")
        for way in WAYS_IN[sample.path.name]:
            assert await paths.info(way) == expected, way


@corpus.each(corpus.samples("damaged/checkpoint-*"))
async def test_a_damaged_sample_is_refused_with_its_cause(sample):
    async with open_paths(sample.path) as paths:
        with pytest.raises(Damaged) as refusal:
            await paths.read(sample.expect["refuse"] + "@/data.safetensors")
    said = str(refusal.value).replace(sample.path.name, "")
    assert sample.expect["refuse"] in said
    assert sample.expect["cause"].lower() in said.lower()
