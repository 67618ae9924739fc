"""The record datasets of the shared corpus."""

import hashlib
import io
import json

import numpy as np
import pytest

from arrayfs.core.base.errors import Damaged
from tests.core.formats.records.support import members
from tests.support import corpus
from tests.support.inprocess import open_paths


@corpus.each(corpus.samples("records/*"))
async def test_every_value(sample):
    async with open_paths(sample.path) as paths:
        inside = sample.expect["dataset"] + "@"
        assert (await paths.info(inside))["length"] == sample.expect["length"]
        tar = await paths.read(f"{inside}/stream.tar")
        assert tar == await paths.read(f"{inside}/data.tar")
        lines = (await paths.read(f"{inside}/stream.jsonl")).splitlines()
        assert len([json.loads(line) for line in lines]) == sample.expect["length"]
        packed = members(tar)
        for value in sample.expect["values"]:
            folder, stem = f"{inside}/records/{value['index']}", value["key"] or "value"
            flat = f"{value['index']:06}.{stem}"
            if value["item"] is not None:
                folder, stem, flat = f"{folder}/{stem}", value["item"], f"{flat}.{value['item']}"
            (name,) = [n for n in await paths.list(folder) if n.rpartition(".")[0] == str(stem)]
            data = await paths.read(f"{folder}/{name}")
            assert packed[f"{flat}.{name.rpartition('.')[2]}"] == data
            if "json" in value:
                assert name.endswith(".json") and json.loads(data) == value["json"]
            elif "text" in value:
                assert name.endswith(".txt") and data.decode() == value["text"]
            elif "array" in value:
                array = np.load(io.BytesIO(data))
                digest = hashlib.sha256(array.tobytes()).hexdigest()
                found = {"dtype": array.dtype.name, "shape": list(array.shape), "sha256": digest}
                assert found == value["array"]
            else:
                assert hashlib.sha256(data).hexdigest() == value["sha256"]
                assert await paths.read(f"{folder}/{stem}.bin") == data


@corpus.each(corpus.samples("damaged/records-*"))
async def test_damage_is_named(sample):
    async with open_paths(sample.path) as paths:
        for name in "stream.tar", "data.tar":
            with pytest.raises(Damaged, match=sample.expect["cause"]):
                await paths.read(f"{sample.expect['refuse']}@/{name}")
