"""Look-alikes of S3 whose listings break its rules. All files are served, or the listing fails."""

import random
from contextlib import asynccontextmanager
from urllib.parse import parse_qsl, urlsplit

import pytest

from arrayfs.core.base.errors import StoreFailed, TooLarge
from arrayfs.core.io import catalog
from arrayfs.core.stores.sources import Access, open_backend
from tests.support.environment import refusing_address
from tests.support.inprocess import open_paths
from tests.support.proxy import page, proxying

NAMES = [f"{number:04}" for number in range(3000)]
SHUFFLED = random.Random(0).sample(NAMES, len(NAMES))
SORTED_PAGES = NAMES[::3] + NAMES[1::3] + NAMES[2::3]


@asynccontextmanager
async def listing(order, token=str):
    def handle(exchange):
        query = dict(parse_qsl(urlsplit(exchange.path).query))
        names = [name for name in order if name.startswith(query.get("prefix", ""))]
        start = int(query.get("continuation-token", 0))
        stop = start + int(query["max-keys"])
        body = "".join(f"<Contents><Key>{name}</Key></Contents>" for name in names[start:stop])
        if stop < len(names):
            body += "<IsTruncated>true</IsTruncated>"
            body += f"<NextContinuationToken>{token(stop)}</NextContinuationToken>"
        return page(200, f"<ListBucketResult>{body}</ListBucketResult>".encode(), "text/xml")

    with refusing_address() as nowhere, proxying(nowhere) as server:
        server.handle = handle
        async with open_paths(open_backend("s3://bucket", Access(True, server.url))) as paths:
            yield paths


@pytest.mark.parametrize("order", [SHUFFLED, NAMES[::-1]], ids=["shuffled", "reversed"])
async def test_an_unsorted_listing_is_served_whole(order):
    async with listing(order) as paths:
        assert await paths.list() == NAMES


async def test_disorder_that_shows_late_fails_one_listing_and_hides_no_name():
    async with listing(SORTED_PAGES) as paths:
        with pytest.raises(StoreFailed, match="not sorted"):
            await paths.list()
        assert await paths.node("0001")
        assert await paths.list() == NAMES


async def test_an_unsorted_listing_has_a_limit(monkeypatch):
    monkeypatch.setattr(catalog, "_UNSORTED_NAMES", 2000)
    async with listing(SHUFFLED) as paths:
        with pytest.raises(TooLarge, match="not sorted"):
            await paths.list()


@pytest.mark.parametrize(("token", "cause"), [("", "truncated"), ("1000", "repeats")])
async def test_a_listing_that_cannot_go_on_fails_and_hides_no_name(token, cause):
    async with listing(NAMES, lambda _: token) as paths:
        with pytest.raises(StoreFailed, match=cause):
            await paths.list()
        assert await paths.node("2999")
