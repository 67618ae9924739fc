"""Only the store's own word makes a chunk absent, and so a fill value."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from arrayfs.core.base.errors import NotFound, StoreFailed
from arrayfs.core.stores.sources import Access, open_backend
from tests.support.inprocess import open_paths
from tests.support.proxy import page, proxying, redirect
from tests.support.samples import zarr_objects

VALUES = np.arange(1, 17).reshape(4, 4)
SPARSE = VALUES * (np.arange(4) < 2)[:, None]


def at_chunks(answer):
    def handle(exchange):
        is_chunk = "/c/" in exchange.path.partition("?")[0].replace("%2F", "/")
        return answer(exchange) if is_chunk else exchange.forward()

    return handle


@pytest.fixture(params=["gcs", "emulator", "s3"])
def proxied(request, monkeypatch):
    """A proxy in front of a bucket that holds `SPARSE`, and a backend that goes through it."""
    bucket = request.getfixturevalue(request.param)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    bucket.put_all(zarr_objects(SPARSE, (2, 4)), "v")
    with proxying(bucket.url) as proxy:
        yield proxy, open_backend(bucket.source, Access(not bucket.env, proxy.url))


async def test_a_chunk_that_the_store_lacks_is_filled(proxied):
    async with open_paths(proxied[1]) as paths:
        np.testing.assert_array_equal(await paths.load("v@"), SPARSE)
        with pytest.raises(NotFound):
            await paths.bucket.store.stat("v/c/1/0")


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize(
    "reply", [page(404), page(410, b""), page(404, b'{"error": {"code": 404}}')]
)
async def test_the_404_of_a_proxy_is_an_error(proxied, reply, everywhere):
    proxy, backend = proxied
    async with open_paths(backend) as paths:
        await paths.info("v@")
        proxy.handle = (lambda _: reply) if everywhere else at_chunks(lambda _: reply)
        with pytest.raises(StoreFailed, match="proxy"):
            await paths.load("v@")
        with pytest.raises(StoreFailed, match="proxy"):
            await paths.bucket.store.stat("v/c/0/0")


@contextmanager
def website(plain_http):
    plain_http.put_all(zarr_objects(SPARSE, (2, 4), compressors=None), "v")
    for path in plain_http.root.rglob("*"):
        os.utime(path, (1, 1))  # A file of this very second would be read a second later.
    with proxying(plain_http.url) as proxy:
        yield proxy


@pytest.mark.parametrize("code", [200, 404])
@pytest.mark.parametrize("target", ["/login/", "/login", "/maintenance/?from=/v/c/0/0#top", "/"])
async def test_a_redirect_to_another_page_is_an_error(plain_http, target, code):
    def handle(exchange):
        if exchange.path == target.partition("#")[0]:
            return page(code, bytes(SPARSE.nbytes // 2))
        return at_chunks(lambda _: redirect(target))(exchange)

    with website(plain_http) as proxy:
        async with open_paths(open_backend(proxy.url, Access())) as paths:
            await paths.info("v@")
            proxy.handle = handle
            with pytest.raises(StoreFailed, match="redirects it to"):
                await paths.load("v@")


@pytest.mark.parametrize("ending", ["", "#part", "?signed=1#part"])
async def test_a_redirect_to_a_mirror_is_followed(plain_http, ending):
    with website(plain_http) as proxy:
        proxy.handle = lambda exchange: redirect(plain_http.url + exchange.path + ending)
        async with open_paths(open_backend(proxy.url, Access())) as paths:
            np.testing.assert_array_equal(await paths.load("v@"), SPARSE)


async def test_a_download_link_may_have_any_name(plain_http):
    with website(plain_http) as proxy:
        (plain_http.root / "v/c/0/0").rename(plain_http.root / "blob")
        proxy.once(lambda _: redirect("/blob"), lambda exchange: exchange.path == "/v/c/0/0")
        async with open_paths(open_backend(proxy.url, Access())) as paths:
            np.testing.assert_array_equal(await paths.load("v@"), SPARSE)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("shards", [None, (2, 4)])
@pytest.mark.parametrize(
    ("link", "target"), [("c/1/0", "gone"), ("c/1/0", "0"), ("c/1", "gone/x"), ("c", "gone")]
)
async def test_a_dangling_link_is_an_error(local, link, target, shards, listed):
    local.put_all(zarr_objects(VALUES, (2, 2), shards=shards), "v")
    path = local.root / "v" / link
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)
    async with open_paths(local.root) as paths:
        if listed:
            assert path.name in await paths.list(str(path.parent.relative_to(local.root)))
        with pytest.raises(StoreFailed, match="link that leads nowhere"):
            await paths.load("v@")


async def test_a_chunk_may_be_absent_from_a_linked_folder(local):
    local.put_all(zarr_objects(SPARSE, (2, 4)), "v")
    (local.root / "v/c").rename(local.root / "chunks")
    (local.root / "v/c").symlink_to("../chunks")
    async with open_paths(local.root) as paths:
        np.testing.assert_array_equal(await paths.load("v@"), SPARSE)
