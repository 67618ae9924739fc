"""Any file of the tree over HTTP, whole or by range, and how the page previews a file or value."""

import codecs
import hashlib
import re
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Any
from urllib.parse import quote

from arrayfs.core.base.errors import Changed
from arrayfs.core.base.limits import FILE_BYTES, KiB, MiB
from arrayfs.core.datasets.values import MEDIA_KINDS
from arrayfs.core.formats.tfrecord.example import sniff
from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.daemon.http import TEXT, Reply, Request, text_reply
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
SNIFFED_BYTES = 256
_TEXT_EXTENSIONS = ("txt", "csv", "tsv", "log", "md")  # In whatever encoding.
_HEIF = (b"ftypheic", b"ftypheix", b"ftypmif1")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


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


async def parts_of(node: FileNode, span: range) -> AsyncGenerator[Bytes]:
    offset = span.start
    try:
        with closing(await node.file().open()) as file:
            while offset < span.stop:
                # As small as the kernel's reads at first, so that the same limits apply.
                step = 128 * KiB if offset - span.start < 4 * MiB else MiB
                if not (part := await file.read(offset, min(step, span.stop - offset))):
                    return
                yield part
                offset += len(part)
    except Changed:
        node.expire()
        raise


async def read_start(node: FileNode, size: int) -> bytes:
    return b"".join([bytes(part) async for part in parts_of(node, range(size))])


def extension_of(name: str) -> str:
    extension = name.rpartition(".")[2].lower()
    return "jpg" if extension == "jpeg" else extension


def kind_of(extension: str, head: Bytes) -> str:
    """`image`, `svg`, `audio`, `video`, `text` or `binary`."""
    if extension in _TEXT_EXTENSIONS:
        return "text"
    if bytes(head[4:12]) in _HEIF:  # HEIF starts like an MP4 video, but is an image.
        return "image"
    if extension not in MEDIA_KINDS:
        start = bytes(head[:SNIFFED_BYTES])
        extension = sniff(start).extension
        if extension == "bin":  # Text may be cut within a character, or be UTF-16.
            extension = sniff(_decoded(start, "surrogateescape")).extension
    if extension in ("txt", "svg"):
        return "text" if extension == "txt" else "svg"
    return MEDIA_KINDS.get(extension, "binary")


def preview(extension: str, head: Bytes, size: int) -> dict[str, Any]:
    """Describe for the page a file of `size` bytes that starts with `head`."""
    kind = kind_of(extension, head)
    if kind == "binary":
        return {"kind": kind, "hex": bytes(head[:SNIFFED_BYTES]).hex()}
    if kind != "text":
        return {"kind": kind}
    text = _decoded(bytes(head), "replace").decode()
    return {"kind": kind, "text": text, "cut": len(head) < size}


def _decoded(head: bytes, errors: str) -> bytes:
    """Convert to UTF-8, dropping a byte order mark and an incomplete last character."""
    is_wide = head.startswith(_BYTE_ORDER_MARKS)
    decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")
    return decoder("replace" if is_wide else errors).decode(head).encode(errors=errors)
