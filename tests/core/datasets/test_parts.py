"""Volumes that a dataset has only in part, after `copy` or `gc`."""

import random
import tarfile
from contextlib import suppress
from functools import partial
from io import BytesIO

import msgpack
import pytest
import trio
from numcodecs import zstd

from arrayfs import DatasetReader, Media, VersionedDataset
from arrayfs.core.base.errors import Damaged, Denied, NotFound, StoreFailed
from arrayfs.core.datasets import volumes
from arrayfs.core.datasets.blobs import VolumeSet
from arrayfs.core.io.bucket import Bucket
from arrayfs.daemon.cli import cli
from arrayfs.daemon.commands.browse import show_info
from arrayfs.daemon.settings import parse_settings
from tests.core.datasets.support import commit, contents, gc, picture, repository, run, stored_bytes
from tests.core.datasets.test_writers import copy_version, intercept_writes, pictures

SECRET = {"image": picture(999), "name": "Confidential"}


def everything_in(folder):
    """With the pages of the table unpacked."""
    found = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    for data in [file.read_bytes() for file in folder.glob("table/*.bag")]:
        tail = data[int.from_bytes(data[-8:], "little") :]
        ends = list(memoryview(tail).cast("Q"))
        found += [zstd.decompress(data[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
    return b"".join(found)


def forget(location, version):
    run(partial(repository(location).remove, version, for_good=True))


def test_a_copy_holds_nothing_of_other_versions(tmp_path):
    commit(source := tmp_path / "d", pictures(range(200)) | {50: SECRET})
    commit(source, {50: None})
    copy_version(source, "v1", there := tmp_path / "there")
    for secret in SECRET["image"].data, b"Confidential":
        assert secret in everything_in(source) and secret not in everything_in(there)
    assert contents(there) == contents(source)
    assert VersionedDataset(there).id == VersionedDataset(source).id
    assert 2000 < copy_version(source, "v0", there).sent_bytes < 6000
    assert contents(there)[50] == SECRET


def test_a_copy_sends_no_value_that_the_destination_built_itself(tmp_path):
    commit(tmp_path / "d", pictures(range(20)))
    commit(there := tmp_path / "there", pictures(range(19, 0, -1)))
    assert copy_version(tmp_path / "d", "v0", there).sent_bytes < 4000
    forget(there, "v0")
    gc(there)
    assert contents(there) == pictures(range(20))


def test_gc_frees_a_part_of_a_volume_under_a_reader(tmp_path, capfdbinary):
    large = {n: {"image": picture(n, 4_300_000)} for n in (1, 3)}
    commit(path := tmp_path / "d", pictures([0]) | large | {2: {"image": picture(2, 2_000_000)}})
    commit(path, {2: None})
    forget(path, "v0")
    reader, size = DatasetReader(path), stored_bytes(path)
    assert reader[0]["image"] == picture(0).data
    version = run(repository(path).version)
    volume, span = VolumeSet(version.folder).place(
        run(partial(version.rows, [2]))[0][1]["image"], ""
    )
    file = volume.section(span.start, span.stop)
    assert bytes(run(partial(file.read, 0, 9))) == large[3]["image"].data[:9]
    foretold = gc(path, dry_run=True).freed_bytes
    assert stored_bytes(path) == size
    assert gc(path).freed_bytes == pytest.approx(foretold, abs=1000)
    assert size - stored_bytes(path) == pytest.approx(2_000_000, abs=2000)
    assert bytes(run(partial(file.read, 4_000_000, 9))) == large[3]["image"].data[4_000_000:][:9]
    assert reader[1]["image"] == large[1]["image"].data
    cli(["cat", f"{path}@/stream.tar"], standalone_mode=False)
    with tarfile.open(fileobj=BytesIO(capfdbinary.readouterr().out)) as tar:
        found = [tar.extractfile(member).read() for member in tar]
    assert found == [row["image"].data for row in (pictures([0]) | large).values()]


def test_maps_are_found_where_what_is_absent_is_denied(tmp_path, monkeypatch):
    commit(tmp_path / "d", pictures(range(2)))
    commit(tmp_path / "d", {0: None})
    copy_version(tmp_path / "d", "v1", there := tmp_path / "there")
    real = Bucket.lookup

    async def lookup(*arguments):
        if (entry := await real(*arguments)) is None:
            raise Denied("403")
        return entry

    monkeypatch.setattr(Bucket, "lookup", lookup)
    assert contents(there) == pictures([1])


def test_info_says_that_the_versions_were_removed(tmp_path):
    commit(tmp_path / "d", pictures([0]))
    run(partial(repository(tmp_path / "d").remove, None))
    with pytest.raises(NotFound, match="recover"):
        trio.run(show_info, str(tmp_path / "d"), parse_settings({}), False)


@pytest.mark.parametrize("content", [b"", msgpack.packb([[0, 9, b"x", 0]]), msgpack.packb([])])
def test_gc_keeps_the_bags_of_a_damaged_map(tmp_path, content):
    commit(tmp_path / "d", pictures(range(2)))
    commit(tmp_path / "d", {0: None})
    copy_version(tmp_path / "d", "v1", there := tmp_path / "there")
    (damaged,) = there.glob("volumes/*.map")
    damaged.write_bytes(content)
    for work in contents, gc:
        with pytest.raises(Damaged, match=damaged.stem):
            work(there)
    assert picture(1).data in everything_in(there)


@pytest.mark.parametrize("seed", range(2))
def test_every_version_survives_copies_and_collections_that_break_off(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(volumes, "VOLUME_BYTES", 9000)
    dice, real_delete = random.Random(seed), Bucket.delete
    values = [*map(picture, range(12)), Media(b"", "jpg")]
    known = {tmp_path / name: {} for name in "abc"}

    def break_off(key):
        if "/leases/" not in key and dice.random() < 0.15:
            raise StoreFailed("the network is gone")

    async def delete(self, key, **options):
        break_off(key)
        await real_delete(self, key, **options)

    for _ in range(30):
        here, there = dice.sample(list(known), 2)
        if not known[here] or dice.random() < 0.3:
            rows = {dice.randrange(8): {"image": dice.choice(values)} for _ in range(6)}
            before = contents(here) if known[here] else {}
            commit(here, rows)
            known[here][VersionedDataset(here).id] = before | rows
            continue
        chosen = dice.choice(list(known[here]))
        with monkeypatch.context() as patch, suppress(StoreFailed):
            if dice.random() < 0.5:
                intercept_writes(patch, break_off)
                copy_version(here, chosen, there)
                known[there][chosen] = known[here][chosen]
            else:
                forget(here, chosen)
                del known[here][chosen]
                intercept_writes(patch, break_off)
                patch.setattr(Bucket, "delete", delete)
                gc(here)
        for place in here, there:
            assert {each: contents(place, version=each) for each in known[place]} == known[place]
