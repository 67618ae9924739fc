"""What GCS, S3 and web servers have in common: statuses, ranges and dates."""

import functools
import re
from collections.abc import Callable
from datetime import datetime
from email.utils import parsedate_to_datetime

from arrayfs.core.base.errors import Changed, Denied, NotFound, StoreFailed
from arrayfs.core.base.limits import MiB
from arrayfs.core.stores.backend import WHOLE, Declined, Download, Span, Transient, Unchanged
from arrayfs.core.stores.http_client import Reply

DOCUMENT_BYTES = 64 * MiB
"""More than any listing page or object description."""

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(-?\d+)|\*)/(\d+)")


def range_header(span: Span) -> dict[str, str]:
    if span == WHOLE:
        return {}
    if span.start < 0:
        return {"Range": f"bytes={span.start}"}
    last = "" if span.stop is None else max(span.start, span.stop - 1)
    return {"Range": f"bytes={span.start}-{last}"}


def refusal(reply: Reply, subject: str, detail: str = "") -> Exception:
    """The error for a reply that is no success. `detail` is the server's own explanation."""
    status = " ".join(f"HTTP {reply.status} {reply.reason}".split())
    if detail:
        status += f" ({' '.join(detail.split())[:300]})"
    match reply.status:
        case 304:
            return Unchanged()
        case 401 | 403:
            return Denied(f"{subject}: permission denied: {status}")
        case 404 | 410:
            return NotFound(f"{subject}: no such object")
        case 412:
            return Changed(f"{subject}: changed while it was open")
        case 429:
            return Declined(status)
        case code if code == 408 or code >= 500:
            return Transient(status)
    return StoreFailed(f"{subject}: the store answered {status}")


def as_download(
    reply: Reply, subject: str, generation: str, size_of: Callable[[], int]
) -> Download:
    """Read the headers of a 200, 206 or 416. `size_of` asks for the size if a 416 lacks it."""
    stated = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
    offset, size = 0, content_length(reply)
    if reply.status == 416:
        size = offset = int(stated[3]) if stated else size_of()
    elif reply.status == 206:
        if not stated or stated[1] is None:
            raise StoreFailed(f"{subject}: the server sent a part without saying which")
        offset, size = int(stated[1]), int(stated[3])
    gzipped = reply.headers.get("Content-Encoding", "").strip().lower() in ("gzip", "x-gzip")
    return Download(size, generation, header_time_ns(reply), offset, reply.readinto, gzipped)


def content_length(reply: Reply) -> int | None:
    return reply.length


def header_time_ns(reply: Reply, header: str = "Last-Modified") -> int:
    """0 if the header is absent or no date."""
    return _date_ns(reply.headers.get(header, ""))


@functools.lru_cache(1024)  # The parts of an object, and often its neighbours, have the same.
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
