"""What is no longer needed is let go of at once, without help from the cycle collector."""

import gc
import time
import weakref

import pytest
import trio

from arrayfs.core.native._native import Source, pool_usage
from arrayfs.core.runtime import buffers
from arrayfs.core.runtime.memory_cache import MemoryCache
from arrayfs.core.stores.backend import Transient
from arrayfs.core.stores.retry import Retrier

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
        await Retrier(Source(40), str).run("key", fail)
    await until_freed(made)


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
    assert 256 <= sum(pool_usage()) / MiB + small_mib <= 256 + 24


def test_a_buffer_counts_in_whole_pages(cache):
    turn_over(cache, 129 * KiB)
    assert 256 <= sum(pool_usage()) / MiB <= 256 + 18


def test_the_buffers_that_a_library_has_handed_out_do_not_count(cache):
    cache.owns_buffers = False
    handed_out = buffers.allocate(300 * MiB)
    turn_over(cache, MiB)
    assert cache.used > 250 * MiB
    del handed_out
