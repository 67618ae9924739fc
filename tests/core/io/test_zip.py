"""Zip archives by range, written by Python's zipfile."""

import io
import random
import zipfile
from contextlib import asynccontextmanager, suppress

import pytest

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.formats.zip.archive import open_zip
from tests.core.formats.stores import CountingBackend
from tests.support.inprocess import open_paths
from tests.support.samples import noise, ramp

MIB = 1 << 20


def zipped(members, method=zipfile.ZIP_STORED, comment=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        archive.comment = comment
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@asynccontextmanager
async def opened(data, **options):
    backend = CountingBackend({"a.zip": data})
    async with open_paths(backend, **options) as paths:
        yield await open_zip(paths.bucket.engine, (await paths.node("a.zip")).file()), backend


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
async def test_members_read_back(method, zip64, monkeypatch):
    members = {"a/é": noise(1000), "empty": b"", "zeros": bytes(5 * MIB)}
    members |= {f"{number:040}": b"x" for number in range(1500)}
    with monkeypatch.context() as patch:
        if zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        data = zipped(members | {"folder/": b""}, method, b"c" * 65535)
    assert (b"PK\6\6" in data) == zip64
    async with opened(data) as (archive, _):
        assert list(archive.members) == list(members)
        for name in list(members)[:5]:
            assert await archive.read(name, limit=5 * MIB) == members[name]
        with pytest.raises(TooLarge, match="zeros"):
            await archive.read("zeros", limit=MIB)


async def test_a_stored_member_is_read_by_range():
    big = noise(8 * MIB)
    async with opened(zipped({"a": big, "b": big})) as (archive, backend):
        assert await (await archive.open("b")).read(5 * MIB, 10) == big[5 * MIB :][:10]
        assert backend.fetched() < MIB // 2


async def test_a_deflated_member_is_read_anywhere_in_little_memory():
    big = noise(3 * MIB) + ramp((12 * MIB,)).tobytes()
    async with opened(zipped({"a": big}, zipfile.ZIP_DEFLATED), memory=16 * MIB) as (archive, _):
        file = await archive.open("a")
        for offset in 20 * MIB - 5, 0, 27 * MIB - 50, 4 * MIB - 1, 13 * MIB:
            assert await file.read(offset, 100) == big[offset : offset + 100]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
async def test_damage_never_gives_wrong_bytes(method):
    members = {"a": ramp((100,)).tobytes(), "b": noise(50)}
    data, chance, intact = zipped(members, method), random.Random(0), 0
    for _ in range(150):
        broken = bytearray(data)
        broken[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        with suppress(Damaged, TooLarge):
            async with opened(bytes(broken)) as (archive, _):
                for name, content in members.items():
                    assert await archive.read(name, limit=MIB) == content
                intact += 1
    assert intact < 75
    with pytest.raises(Damaged, match="truncated"):
        async with opened(data[:-30]):
            pass
