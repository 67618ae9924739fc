"""A token that opens anything at Google is never sent over plain http."""

import pytest

from arrayfs.core.base.errors import Denied
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.sources import Access, open_backend
from tests.support.inprocess import open_paths
from tests.support.proxy import proxying


@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.parametrize("named_key", [False, True])
async def test_a_token_from_elsewhere_is_withheld(gcs, monkeypatch, by_variable, named_key):
    key, logins = str(gcs.require_token()), []

    def watch(exchange):
        logins.append(exchange.headers.get("Authorization"))
        return exchange.forward()

    with proxying(gcs.url) as proxy:
        proxy.handle = watch
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
        access = Access(False, None if by_variable else proxy.url, key if named_key else None)
        async with open_paths(open_backend(gcs.source, access)) as paths:
            with pytest.raises(Denied, match="plain http"):
                await paths.list()
            with pytest.raises(Denied, match="plain http"):
                await paths.bucket.write("key", b"", replaces=Condition.ANY)
    assert set(logins) == {None}


async def test_an_emulator_needs_no_credentials(gcs, monkeypatch):
    gcs.put("key", b"abc")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url.removeprefix("http://"))
    async with open_paths(open_backend(gcs.source, Access())) as paths:
        assert await paths.read("key") == b"abc"
