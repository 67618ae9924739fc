"""A version behind `@`: its files, what reading it fetches, and damage."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from arrayfs import Box, DatasetReader, Media, VersionedDataset
from arrayfs.core.base.errors import Damaged, NotFound
from arrayfs.core.namespace import registry
from arrayfs.core.verify.audit import Audit
from tests.core.datasets import first_format
from tests.core.datasets.support import commit, contents, differences, picture, stored_bytes
from tests.support.inprocess import open_paths
from tests.support.samples import noise

FILM = noise(5 << 20)
ROWS = {
    "a": {"image": picture(0), "label": 1, "box": Box(1, 2, 3, 4), "frames": [picture(1)] * 2},
    "b": {"label": 2.5, "frames": [], "more": {"mask": picture(2), "n": 1}, "text": "é" * 400},
    "c": {"label": 3, "film": Media(FILM, "mp4"), "notes": Media(b"\xff{", "json")},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    commit(root / "pets", {"old": {"label": 0}}, tags=["first"])
    commit(root / "pets", ROWS | {"old": None}, "second")
    return root


def test_a_mount_shows_every_version(source, module_mount):
    pets = module_mount(source) / "pets@"
    info = json.loads((pets / "info.json").read_text())
    assert (info["length"], info["version"], info["message"]) == (3, "v1", "second")
    assert info["columns"] == {
        "box": "box",
        "film": "mp4",
        "frames": "jpg[]",
        "image": "jpg",
        "label": "float|int",
        "more/mask": "jpg",
        "more/n": "int",
        "notes": "json",
        "text": "utf8",
    }
    assert {path.name for path in (pets / "versions").iterdir()} == {"v0", "v1", "first", "latest"}
    for old in "version=v0", "version=first", "versions/v0":
        assert (pets / old / "records/0/label.json").read_text() == "0\n"
    assert not (pets / "version=v2").exists()
    names = [sorted(path.name for path in (pets / f"records/{n}").iterdir()) for n in (0, 1)]
    assert names == [
        ["box.json", "frames", "image.jpg", "label.json"],
        ["frames", "label.json", "more", "text.txt"],
    ]
    assert json.loads((pets / "records/0/box.json").read_text())["type"] == "box"
    assert (pets / "records/1/more/mask.jpg").read_bytes() == picture(2).data
    assert (pets / "records/1/_key.txt").read_text() == "b"
    assert (pets / "records/2/film.mp4").read_bytes() == FILM
    assert np.load(pets / "columns/label/data.npy").tolist() == [1, 2.5, 3]
    stream = (pets / "version=v1/shuffle=1/stream.tar").read_bytes()
    assert stream == (pets / "shuffle=1/data.tar").read_bytes()
    with tarfile.open(fileobj=io.BytesIO(stream)) as tar:
        assert tar.extractfile("000002.film.mp4").read() == FILM
        assert tar.extractfile("000002.notes.json").read() == b"\xff{"
        assert tar.extractfile("000000.frames.1.jpg").read() == picture(1).data
    lines = (pets / "select=_key,notes/stream.jsonl").read_text().splitlines()
    assert json.loads(lines[2])["_key"] == "c"
    assert json.loads(lines[2])["notes"] == "records/000002/notes.json"


async def verified(root):
    async with open_paths(str(root)) as paths:
        audit = Audit(registry.verifiers())
        await audit.verify((await paths.node("pets@")).content)
        return list(audit.faults)


def flip(folder, marker=None):
    for file in folder.iterdir():
        data = bytearray(file.read_bytes())
        if (at := data.find(marker) if marker else 20) >= 0:
            data[at] ^= 1
            file.write_bytes(data)


@pytest.fixture
def copied(source, tmp_path):
    return shutil.copytree(source / "pets", tmp_path / "pets")


async def test_a_changed_byte_of_a_value_is_noticed_and_harms_no_other(copied):
    assert await verified(copied.parent) == []
    flip(copied / "volumes", picture(0).data)
    flip(copied / "volumes", FILM[-99:])
    async with open_paths(str(copied.parent)) as paths:
        for path in "records/0/image.jpg", "stream.tar":
            with pytest.raises(Damaged, match=r"'image' of record 0.*checksum"):
                await paths.read(f"pets@/{path}")
        assert await paths.read("pets@/records/0/frames/0.jpg") == picture(1).data
    faults = " ".join(await verified(copied.parent))
    assert "record 0" in faults
    assert "record 2" in faults


@pytest.mark.parametrize("part", ["table", "manifests", "volumes"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
async def test_damage_names_the_object(copied, part, harm):
    if harm == "flip":
        flip(copied / part)
    for file in (copied / part).iterdir() if harm != "flip" else ():
        file.write_bytes(file.read_bytes()[:9]) if harm == "cut" else file.unlink()
    async with open_paths(str(copied.parent)) as paths:
        with pytest.raises(Damaged, match=f"pets/{part}/"):
            await paths.read("pets@/stream.tar")
        with pytest.raises((Damaged, NotFound)):
            await paths.read("pets@/version=nothing/info.json")


def test_a_large_table_is_read_and_patched_in_small_parts(gcs):
    location, access = f"{gcs.source}/big", {"endpoint": gcs.url, "anonymous": True}
    rng = np.random.default_rng(0)
    with VersionedDataset(gcs.root / "big", create=True) as dataset:
        dataset.extend({"noise": rng.bytes(100)} for _ in range(12_000))
        dataset.commit()
    size = stored_bytes(gcs.root)
    gcs.stats()
    assert len(DatasetReader(location, **access)[7000]["noise"]) == 100
    commit(location, {5000: {"image": picture(1)}}, **access)
    found = differences(location, "v0", "v1", **access)
    assert [(each.key, each.columns) for each in found] == [(5000, ["noise", "image"])]
    assert gcs.stats()["bytes"] < size / 5
    assert not gcs.reads("big/volumes")
    assert stored_bytes(gcs.root) < size + 16_000


def test_the_first_format_is_still_read_and_extended(tmp_path):
    path = shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "d")
    for name, rows in first_format.VERSIONS.items():
        np.testing.assert_equal(contents(path, version=name), rows)
    assert VersionedDataset(f"{path}@first").info == {"classes": ["cat"]}
    assert DatasetReader(path)[-1, ["image"]] == {"image": first_format.IMAGE.data}
    commit(path, {"again": {"image": first_format.IMAGE}})
    assert VersionedDataset(path).history()[0]["new_bytes"] == 0
