"""From settings to a tree of nodes, for a mount and for the commands that need none."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

from arrayfs.core.base.errors import NotFound
from arrayfs.core.io.connect import open_bucket
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.plain import Namespace
from arrayfs.core.namespace.registry import INFO
from arrayfs.core.stores.backend import Attempt, Backend
from arrayfs.core.stores.local import LocalBackend
from arrayfs.daemon import mounts
from arrayfs.daemon.settings import Settings, backend_for


@asynccontextmanager
async def open_tree(
    source: str, settings: Settings, own_views: bool = False
) -> AsyncIterator[Namespace]:
    """With `own_views`, `@` is decoded here even if `source` lies in a mount."""
    backend = backend_for(source, settings)
    async with open_bucket(
        _without_views(backend) if own_views else backend,
        memory=settings.memory,
        ttl=settings.ttl,
        timeout=settings.timeout,
        markers=registry.folder_markers,
        cache_dir=settings.cache_dir,
        cache_size=settings.cache_size,
    ) as bucket:
        yield Namespace(bucket, settings.list_views)


def _without_views(backend: Backend) -> Backend:
    """Hides a mount's `@` folders, which would pass for real ones and so win over our own."""
    if isinstance(backend, LocalBackend) and mounts.locate(backend.root):
        mounted = _MountedBackend(backend.root)
        mounted.access = backend.access
        return mounted
    return backend


class _MountedBackend(LocalBackend):
    def _open(self, key: str, flags: int, attempt: Attempt) -> AbstractContextManager[int]:  # type: ignore[override]
        if key.rstrip("/").endswith("@") and _is_view(f"{self.root}/{key}"):
            raise NotFound(f"{self.locate(key)}: no such object")
        return super()._open(key, flags, attempt)


def _is_view(path: str) -> bool:
    """The inside of something damaged cannot be looked up at all."""
    return not os.path.exists(path.rstrip("/")) or os.path.exists(f"{path}/{INFO}")
