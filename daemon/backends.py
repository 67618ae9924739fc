"""From settings to a backend, without the engine."""

from arrayfs.core.stores.backend import Backend
from arrayfs.core.stores.sources import Access, open_backend
from arrayfs.daemon.settings import Settings


def backend_for(source: str, settings: Settings) -> Backend:
    """Refuses a malformed source or endpoint. No request is made."""
    access = Access(
        anonymous=settings.anonymous,
        endpoint=settings.endpoint,
        credentials=settings.credentials,
        confined=settings.allow_other,
        allow_links=tuple(settings.allow_links),
    )
    backend = open_backend(source, access)
    if settings.allow_writes:
        backend.check_writable()
    return backend
