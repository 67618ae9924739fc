"""Random sets of keys, in pages of any size, against a model of the tree."""

import random
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from arrayfs.core.base import names
from arrayfs.core.base.errors import NotFound
from arrayfs.core.io import catalog
from arrayfs.core.namespace.nodes import Directory
from arrayfs.core.stores.local import LocalBackend
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend

# Names that sort on both sides of "a/", and some that cannot be paths.
PARTS = ["a", "a.", "a-b", "a.txt", "a0", "a b", "b", "é", "", ".", "..", "x" * 256]


class SmallPages(MemoryBackend):
    page_size = 1

    def list(self, prefix, stem, cursor, limit, attempt):
        return super().list(prefix, stem, cursor, min(limit, self.page_size), attempt)


def model(keys, prefix):
    """Whether each name under `prefix` is a folder."""
    below = [key.removeprefix(prefix).partition("/") for key in keys if key.startswith(prefix)]
    usable = [(name, slash) for name, slash, _ in below if name.strip(".") and len(name) < 256]
    return {name: (name, "/") in usable for name, _ in usable}


@pytest.mark.parametrize("seed", range(30))
async def test_lookup_and_listing_agree_with_the_keys(seed):
    rng = random.Random(seed)
    keys = {"/".join(rng.choices(PARTS, k=rng.randint(1, 3))) for _ in range(40)} - {""}
    backend = SmallPages(dict.fromkeys(keys, b"1"))
    backend.page_size = rng.choice([1, 2, 3, 1000])

    async def look_up(paths, prefix):
        found = {}
        for name in rng.sample(PARTS, len(PARTS)):
            try:
                if name:
                    found[name] = isinstance(await paths.node(prefix + name), Directory)
            except NotFound:
                pass
        return found

    async with open_paths(backend, ttl=rng.choice([0, 60])) as paths:
        for prefix in ["", *(f"{name}/" for name, folder in model(keys, "").items() if folder)]:
            assert await look_up(paths, prefix) == model(keys, prefix)
            listed = [item async for item in (await paths.node(prefix)).entries()]
            assert sorted((name, isinstance(node, Directory)) for name, node in listed) == sorted(
                model(keys, prefix).items()
            )
            assert await look_up(paths, prefix) == model(keys, prefix)


async def test_a_lookup_waits_half_a_second_for_a_listing_under_way(mock_clock):
    asked, listing_may_end = [], threading.Event()

    class StalledListing(MemoryBackend):
        def list(self, prefix, stem, cursor, limit, attempt):
            asked.append(stem) if stem else listing_may_end.wait()
            return super().list(prefix, stem, cursor, limit, attempt)

    async with open_paths(StalledListing(dict.fromkeys("abc", b"1"))) as paths:
        try:
            for name in "ab":
                await paths.node(name)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(paths.node, "c")  # The third miss starts the listing.
                for seconds in 0.49, 0.02:
                    await wait_all_tasks_blocked(0.05)
                    assert asked == ["a", "b"]
                    mock_clock.jump(seconds)
            assert asked == ["a", "b", "c"]
        finally:
            listing_may_end.set()


async def test_a_slow_local_listing_does_not_pass_for_fresh(tmp_path):
    for number in range(2500):
        (tmp_path / f"{number:04}").touch()
    async with open_paths(tmp_path, ttl=0.5) as paths:
        entries = paths.root.entries()
        await anext(entries)
        (tmp_path / "late").touch()
        await trio.sleep(0.6)
        assert len([entry async for entry in entries]) == 2499
        assert (await paths.node("late")).size == 0
        assert "late" in await paths.list()


def test_every_member_name_gets_a_path_of_its_own():
    members = ["", ".", "..", "info.json", "%69nfo.json", "a=b", "a%3Db", "a/b", "100%", "%FF"]
    members += ["\0", "\ud800", "é" * 200, "é" * 200 + "x", "x%~0123456789abcdef", "plain"]
    escaped = [names.escape(name, {"info.json"}) for name in members]
    assert len(set(escaped)) == len(members)
    assert all(names.is_usable(name) and "=" not in name for name in escaped)
    assert "info.json" not in escaped and "plain" in escaped
    for name, component in zip(members, escaped, strict=True):
        assert names.unescape(component) in (name, None)


@pytest.mark.parametrize("ttl", [0, 60])
async def test_open_listings_are_charged_for_and_outlive_eviction(tmp_path, monkeypatch, ttl):
    monkeypatch.setattr(catalog, "_UNPACKED_NAMES", 1500)  # The second listing has to pack.
    files = [f"{number // 2:05}" + ".txt" * (number % 2) for number in range(4500)]
    for size, name in enumerate(files):
        (tmp_path / name).write_bytes(bytes(size % 3))
    async with open_paths(LocalBackend(str(tmp_path)), ttl=ttl) as paths:
        cache, listings = paths.bucket.engine.cache, [paths.root.entries() for _ in range(2)]
        for number, name in enumerate(files):
            for listing in listings:
                found, node = await anext(listing)
                assert (found, node.size) == (name, number % 3)
            if not number % 700:
                cache.drop_where(lambda key: True)
                assert cache.used > 0
        assert [await anext(listing, None) for listing in listings] == [None, None]
