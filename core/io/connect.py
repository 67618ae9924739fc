"""From a backend to a `Bucket` that is ready to read."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from arrayfs.core.io.bucket import Bucket
from arrayfs.core.io.catalog import Markers
from arrayfs.core.runtime.budget import DEFAULT_CACHE_SIZE
from arrayfs.core.runtime.engine import Engine, open_engine
from arrayfs.core.stores.backend import Backend
from arrayfs.core.stores.disk.cache import DiskCache
from arrayfs.core.stores.store import Store


def connect(
    engine: Engine,
    backend: Backend,
    *,
    ttl: float,
    timeout: float,
    markers: Markers = list,
    cache_dir: str | None = None,
    cache_size: int = DEFAULT_CACHE_SIZE,
) -> Bucket:
    """Makes no request. Where nothing can be listed, a folder is known by one of `markers`."""
    disk = None if cache_dir is None else DiskCache(backend, cache_dir, cache_size)
    return Bucket(engine, Store(backend, timeout, disk), ttl, markers)


@asynccontextmanager
async def open_bucket(backend: Backend, *, memory: int, **options: Any) -> AsyncIterator[Bucket]:
    """`connect`, on an engine of its own. Leaving stops its work."""
    async with AsyncExitStack() as last, open_engine(memory) as engine:
        bucket = connect(engine, backend, **options)
        if disk := bucket.store.disk:
            last.push_async_callback(disk.close)
            await disk.trim()
        yield bucket
