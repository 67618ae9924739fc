"""Writes to servers that are not our own fake of GCS."""

import json

import pytest

from arrayfs.core.base.errors import Changed, StoreFailed
from arrayfs.core.stores.sources import Access, open_backend
from arrayfs.core.stores.store import Store
from tests.core.stores.test_store_writes import ABSENT, ANY
from tests.support.proxy import proxying
from tests.support.samples import noise


def store_at(bucket, url):
    backend = open_backend(bucket.source, Access(True, url))
    backend.part_bytes = 256 << 10
    return Store(backend, timeout=20)


@pytest.mark.parametrize("data", [b"", b"\r\n--\r", noise(600_000)], ids=len)
async def test_the_emulator_takes_every_kind_of_change(emulator, data):
    store, key = store_at(emulator, emulator.url), "a b/ü%2F?#+&="
    first = await store.write(key, b"old", replaces=ABSENT)
    info = await store.write(key, data, replaces=first)
    with pytest.raises(Changed):
        await store.write(key, b"late", replaces=first)
    info = await store.move(key, info, "moved", replaces=ABSENT)
    assert (await store.read("moved")).data == data
    await store.delete("moved", expected=info)
    page = await store.list("")
    assert not (page.objects or page.folders)


@pytest.mark.parametrize("wrong", [{"size": "3"}, {"crc32c": "AAAAAA=="}])
async def test_other_bytes_than_were_sent_are_no_success(emulator, wrong):
    def misreport(exchange):
        body = json.dumps(json.loads(exchange.forward()[2]) | wrong).encode()
        return 200, [("Content-Length", str(len(body)))], body

    with proxying(emulator.url) as proxy:
        proxy.once(misreport)
        store = store_at(emulator, proxy.url)
        with pytest.raises(StoreFailed, match="other bytes"):
            await store.write("key", b"data", replaces=ANY)
