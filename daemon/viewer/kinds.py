"""How the page shows a file or a value, by its extension or else its first bytes."""

import codecs
from typing import Any

from arrayfs.core.datasets.values import MEDIA_KINDS
from arrayfs.core.model.records.media import guess_type
from arrayfs.core.runtime.buffers import Bytes

SNIFFED_BYTES = 256
_TEXT_EXTENSIONS = ("txt", "csv", "tsv", "log", "md")  # In whatever encoding.
_HEIF = (b"ftypheic", b"ftypheix", b"ftypmif1")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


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
        extension = guess_type(start).extension
        if extension == "bin":  # Text may be cut within a character, or be UTF-16.
            extension = guess_type(_decoded(start, "surrogateescape")).extension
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
