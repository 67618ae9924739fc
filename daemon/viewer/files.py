"""Any file of the tree over HTTP, whole or by range."""

import hashlib
import io
import re
from collections.abc import AsyncGenerator
from contextlib import closing
from urllib.parse import quote

from arrayfs.core.base.errors import Changed
from arrayfs.core.base.limits import FILE_BYTES, KiB, MiB
from arrayfs.core.namespace.nodes import FileNode
from arrayfs.daemon.http import TEXT, Reply, Request, text_reply
from arrayfs.daemon.viewer.kinds import extension_of
from arrayfs.daemon.viewer.nodes import NodeCache, Path

_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})")
# No type here can run scripts: HTML is sent as text, and unlisted types only as downloads.
_TYPES = {
    **{name: f"image/{name}" for name in ("png", "apng", "gif", "webp", "bmp", "avif")},
    **{name: f"audio/{name}" for name in ("wav", "flac", "ogg", "aac")},
    **{name: f"video/{name}" for name in ("mp4", "webm")},
    **dict.fromkeys(("txt", "md", "csv", "tsv", "jsonl", "yaml", "html", "htm", "xml"), TEXT),
    "jpg": "image/jpeg",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "m4a": "audio/mp4",
    "mov": "video/quicktime",
    "m4v": "video/mp4",
    "mkv": "video/x-matroska",
    "json": "application/json",
    "svg": "image/svg+xml",
}


async def send_file(nodes: NodeCache, path: Path, request: Request) -> Reply:
    node, extension = await nodes.file(path), extension_of("".join(path[-1:]))
    reply = Reply(b"", _TYPES.get(extension, "application/octet-stream"))
    if extension == "svg" or extension not in _TYPES:  # An <img> shows it all the same.
        name = quote(path[-1], safe="", errors="replace")
        reply.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{name}"
    span = range(FILE_BYTES)
    if not node.file().is_stream:
        if not node.derived:
            reply.headers["ETag"] = f'"{hashlib.sha256(repr(node.version).encode()).hexdigest()}"'
        wanted = _wanted(request, node.size, reply.headers.get("ETag"))
        if wanted is not None and not wanted:
            reply = text_reply(f"the range lies outside the file's {node.size} bytes", 416)
            reply.headers["Content-Range"] = f"bytes */{node.size}"
            return reply
        span = wanted or range(node.size)
        reply.headers |= {"Accept-Ranges": "bytes", "Content-Length": str(len(span))}
        if wanted:
            reply.status = 206
            reply.headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{node.size}"
    reply.rest = parts_of(node, span)
    if request.method != "HEAD":  # Read before sending headers, so an error can set the status.
        reply.body = await anext(reply.rest, b"")
    return reply


def _wanted(request: Request, size: int, tag: str | None) -> range | None:
    """The requested range, or None for the whole file, as also for several or malformed ranges."""
    found = _RANGE.fullmatch(request.headers.get("range", ""))
    if not found or not any(found.groups()) or request.headers.get("if-range", tag) != tag:
        return None
    first, last = found.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    if last and int(last) < int(first):
        return None
    return range(size)[int(first) : int(last) + 1 if last else None]


async def parts_of(node: FileNode, span: range) -> AsyncGenerator[bytes]:
    offset = span.start
    try:
        with closing(await node.file().open()) as file:
            while offset < span.stop:
                # As small as the kernel's reads at first, so that the same limits apply.
                step = 128 * KiB if offset - span.start < 4 * MiB else 256 * KiB
                # A copy, because a view would keep its whole piece alive while the client pauses.
                if not (part := bytes(await file.read(offset, min(step, span.stop - offset)))):
                    return
                yield part
                offset += len(part)
    except Changed:
        node.expire()
        raise


async def read_start(node: FileNode, size: int) -> bytes:
    start = io.BytesIO()  # Joining the parts would take twice the memory.
    async for part in parts_of(node, range(size)):
        start.write(part)
    return start.getvalue()
