"""A folder of an arrayfs mount as a source, for commands that must open its contents themselves."""

import os
from contextlib import AbstractContextManager

from arrayfs.core.base.errors import NotFound
from arrayfs.core.namespace.registry import INFO
from arrayfs.core.stores.backend import Attempt, Backend
from arrayfs.core.stores.local import LocalBackend
from arrayfs.daemon import mounts


def without_views(backend: Backend) -> Backend:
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
