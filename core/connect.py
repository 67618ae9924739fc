"""From a backend to a `Bucket` that is ready to read."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from arrayfs.core import registry
from arrayfs.core.bucket.bucket import Bucket
from arrayfs.core.engine import open_engine
from arrayfs.core.stores.backend import Backend
from arrayfs.core.stores.store import Store


@asynccontextmanager
async def open_bucket(
    backend: Backend, *, memory: int, ttl: float, timeout: float
) -> AsyncIterator[Bucket]:
    """The bucket has an engine of its own. Leaving stops its work and closes `backend`."""
    with closing(backend):
        async with open_engine(memory) as engine:
            yield Bucket(engine, Store(backend, timeout), ttl, registry.folder_markers())
