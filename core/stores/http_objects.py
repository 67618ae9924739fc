"""What GCS, S3, the Hub and web servers have in common: statuses and dates."""

import functools
from datetime import datetime
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

from arrayfs.core.base.errors import Changed, Denied, NotFound, StoreFailed
from arrayfs.core.stores.backend import NotApplied, Transient
from arrayfs.core.stores.http_client import Reply


def error_for(reply: Reply, subject: str, detail: str = "") -> Exception:
    """The error for a reply that is no success. `detail` is the server's own explanation."""
    status = " ".join(f"HTTP {reply.status} {reply.reason}".split())
    if detail:
        status += f" ({' '.join(detail.split())[:300]})"
    match reply.status:
        case 401 | 403:
            return Denied(f"{subject}: permission denied: {status}")
        case 404 | 410:
            return NotFound(f"{subject}: no such object")
        case 412:
            return Changed(f"{subject}: changed while it was open")
        case 429:
            return NotApplied(status)
        case code if code == 408 or code >= 500:
            return Transient(status)
    return StoreFailed(f"{subject}: the store answered {status}")


def foreign_reply(reply: Reply, subject: str, store: str) -> StoreFailed:
    """The error for a reply that must not be taken for the store's word that nothing is there."""
    return StoreFailed(
        f"{subject}: HTTP {reply.status} came from something other than {store}, such as a proxy"
    )


def redirected_away(reply: Reply, subject: str) -> StoreFailed:
    page = urlsplit(reply.url)  # Its query and login may hold secrets.
    return StoreFailed(
        f"{subject}: the server redirects it to {page.hostname}{page.path}, "
        f"which is not the object (HTTP {reply.status})"
    )


def is_web_page(reply: Reply) -> bool:
    return reply.status in (200, 206) and "html" in reply.headers.get("Content-Type", "").lower()


def header_time_ns(reply: Reply, header: str = "Last-Modified") -> int:
    """The time in `header`, or 0 if it is absent or is not a date."""
    return _date_ns(reply.headers.get(header, ""))


@functools.lru_cache(1024)  # The parts of an object, and often its neighbours, share a date.
def _date_ns(text: str) -> int:
    try:
        return int(parsedate_to_datetime(text).timestamp()) * 10**9
    except ValueError:
        return 0


def iso_time_ns(text: str | None) -> int:
    try:
        return round(datetime.fromisoformat(text or "").timestamp() * 1e6) * 1000
    except ValueError:
        return 0
