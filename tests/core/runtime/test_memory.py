"""What is no longer needed is let go of at once, without help from the cycle collector."""

import gc
import time
import weakref
from contextlib import closing, suppress

import pytest
import trio

from arrayfs.core.base.errors import Changed, TimedOut
from arrayfs.core.native._native import pool_usage
from arrayfs.core.runtime import buffers
from arrayfs.core.runtime.context import VersionPins
from arrayfs.core.runtime.engine import open_engine
from arrayfs.core.runtime.memory_cache import MemoryCache
from arrayfs.core.stores import stalls
from arrayfs.core.stores.backend import Transient
from arrayfs.core.stores.retry import Retrier
from arrayfs.core.stores.sources import Access, open_backend
from arrayfs.core.stores.store import Store
from tests.core.stores.test_http import HANG_UP, OK, head, scripted
from tests.core.stores.test_stalls import FOR_EVER, REST

KiB, MiB = 1 << 10, 1 << 20


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def until_freed(references):
    with trio.fail_after(10):  # The last thread may still be ending.
        while any(reference() is not None for reference in references):
            await trio.sleep(0.01)


@pytest.mark.parametrize(
    ("replies", "timeout"),
    [
        ([[OK[0], b"ab", HANG_UP], REST], 40),
        ([[OK[0], b"ab", FOR_EVER], REST], 40),
        ([[OK[0], b"ab", HANG_UP], [head(404, "Content-Length: 0")], OK], 40),
        ([[OK[0], b"ab", FOR_EVER], [FOR_EVER]], 1),
    ],
    ids=["cut", "stalled", "replaced", "abandoned"],
)
async def test_a_failed_attempt_leaves_no_buffer(replies, timeout, monkeypatch, no_collector):
    made = []

    def allocate(size):
        buffer = buffers.allocate(size)
        made.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr("arrayfs.core.stores.transfer.allocate", allocate)
    monkeypatch.setattr(stalls, "_MIN_SILENCE_ALONE", 0.3)
    with (
        scripted(*[OK] * 8, *replies) as (url, _),
        closing(open_backend(url, Access())) as backend,
    ):
        store = Store(backend, timeout)
        for _ in range(9):
            with suppress(Changed, TimedOut):
                await store.read("key")
        await until_freed(made)
    assert store.retrier.retries


async def test_an_attempt_that_fails_as_it_is_cancelled_leaves_no_buffer(no_collector):
    made, token = [], trio.lowlevel.current_trio_token()

    def cancel():
        time.sleep(0.1)  # The event loop sees the failure only afterwards.
        scope.cancel()

    def fail(attempt):
        buffer = buffers.allocate(1)
        made.append(weakref.ref(buffer))
        token.run_sync_soon(cancel)
        raise Transient("the reply was cut off")

    with trio.CancelScope() as scope:
        await Retrier(40).run("key", fail)
    await until_freed(made)


async def test_the_versions_of_chunks_are_kept_as_long_as_their_file():
    async with open_engine(MiB) as engine:
        kept = VersionPins()
        for cell in range(100):
            assert engine.first_version(VersionPins(), cell, "1") == "1"
            assert engine.first_version(kept, "cell", str(cell)) == "0"
        assert len(engine._versions) == 1


@pytest.fixture
def cache():
    """Of 256 MiB. No buffer is touched, so it takes no memory."""
    gc.collect()
    cache = MemoryCache(256 * MiB)
    cache.owns_buffers = True
    return cache


def turn_over(cache, size):
    for key in range(2 * cache.budget // size):
        cache.put(key, buffers.allocate(size), size)


@pytest.mark.parametrize("small_mib", [0, 64])
def test_a_buffer_that_is_evicted_while_in_use_still_counts(cache, small_mib):
    in_use = buffers.allocate(100 * MiB)
    cache.put("in use", in_use, len(in_use))
    for key in range(small_mib * 128):
        cache.put(("small", key), b"", 8 * KiB - 600, awaited=True)
    turn_over(cache, MiB)
    assert cache.get("in use") is None
    assert 256 <= sum(pool_usage()) / MiB + small_mib <= 256 + 26


def test_a_buffer_counts_in_whole_pages(cache):
    turn_over(cache, 129 * KiB)
    assert 256 <= sum(pool_usage()) / MiB <= 256 + 18


def test_the_buffers_that_a_library_has_handed_out_do_not_count(cache):
    cache.owns_buffers = False
    handed_out = buffers.allocate(300 * MiB)
    turn_over(cache, MiB)
    assert cache.used > 250 * MiB
    del handed_out
