"""Guessing the type of a value that states none, from its first bytes."""

import re

from arrayfs.core.base.errors import Damaged
from arrayfs.core.model.records.values import BYTES, ValueType, decode_text
from arrayfs.core.runtime.buffers import Bytes

_MAGIC = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<wav>RIFF....WAVE)|(?P<flac>fLaC[\0\x80])|(?P<ogg>OggS\0)|(?P<mp3>ID3[\2-\4]\0)"
    rb"|(?P<avif>....ftypavif)|(?P<mp4>\0\0..ftyp)|(?P<webm>\x1a\x45\xdf\xa3)|(?P<tif>II\*\0|MM\0\*)",
    re.DOTALL,
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")
_BY_EXTENSION = {name: ValueType(name) for name in [*_MAGIC.groupindex, "txt"]}


def guess_type(data: Bytes) -> ValueType:
    """Guesses a file type. Python still gets bytes, so that a feature has only one type."""
    if found := _MAGIC.match(data):
        return _BY_EXTENSION[str(found.lastgroup)]
    if _CONTROL.search(data):
        return BYTES
    try:
        decode_text(data)
    except Damaged:
        return BYTES
    return _BY_EXTENSION["txt"]
