"""From a backend to a `Bucket` that is ready to read."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from arrayfs.core.io.bucket import Bucket
from arrayfs.core.namespace import registry
from arrayfs.core.runtime.budget import DEFAULT_CACHE_SIZE
from arrayfs.core.runtime.engine import open_engine
from arrayfs.core.stores.backend import Backend
from arrayfs.core.stores.store import Store


@asynccontextmanager
async def open_bucket(
    backend: Backend,
    *,
    memory: int,
    ttl: float,
    timeout: float,
    cache_dir: str | None = None,
    cache_size: int = DEFAULT_CACHE_SIZE,
) -> AsyncIterator[Bucket]:
    """The bucket has an engine of its own. Leaving stops its work and closes `backend`."""
    async with AsyncExitStack() as stack:
        stack.callback(backend.close)
        if cache_dir is None:
            store = Store(backend, timeout)
        else:
            from arrayfs.core.stores.disk.cache import DiskCachedStore

            store = cached = DiskCachedStore(backend, timeout, cache_dir, cache_size)
            stack.push_async_callback(cached.close)
            await cached.resize(cache_size)
        async with open_engine(memory) as engine:
            yield Bucket(engine, store, ttl, registry.folder_markers())
