"""What a row of a versioned dataset is, and the values that it may hold.

A value is None, a bool, an int, a float, text, bytes, a NumPy array, one of the classes here, or a
list or dict of values. Rows may differ in their columns.
"""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from arrayfs.core.base.errors import BadRequest, brief

Key: TypeAlias = int | str
"""Rows are in the order of their keys: integers first, then text by code point."""
Row: TypeAlias = Mapping[str, Any]
KeyedRow: TypeAlias = tuple[Key | None, Row]
"""What a source yields. Rows without a key are numbered 0, 1, ... in their order."""

KEY_BYTES = 4096
MEDIA_KINDS = {
    extension: kind
    for kind, extensions in {
        "image": "jpg png apng gif webp bmp tif tiff avif svg",
        "audio": "wav mp3 flac ogg opus m4a aac",
        "video": "mp4 webm mkv mov avi m4v",
    }.items()
    for extension in extensions.split()
}
_EXTENSION = re.compile("[a-z0-9]{1,16}")


@dataclass(frozen=True, slots=True)
class Link:
    """`size` bytes from `offset` of a file that stays where it is; without `size`, to its end.

    `url` is a path or any URL that can be mounted.
    """

    url: str
    offset: int = 0
    size: int | None = None
    _pin: bytes | str | None = field(default=None, init=False, repr=False, compare=False)
    """For a link read from a dataset: the digest or stamp of its target when it was linked."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", os.fspath(self.url))
        object.__setattr__(self, "offset", operator.index(self.offset))
        if self.size is not None:
            object.__setattr__(self, "size", operator.index(self.size))
        if not self.url or self.offset < 0 or (self.size or 0) < 0:
            raise BadRequest(f"a link needs a URL, and no offset or size below 0: {self}")


@dataclass(frozen=True, slots=True)
class Media:
    """A picture, a sound, a film or any other file: its bytes, a local file to store, or a link.

    `type` is its extension, by default that of the path or link. A `mask` is a picture whose
    pixels are classes, to be drawn over the other pictures of its row.
    """

    data: bytes | str | os.PathLike[str] | Link
    type: str = ""
    _: KW_ONLY
    mask: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.data, bytearray | memoryview):
            object.__setattr__(self, "data", bytes(self.data))
        extension = self.type
        if not extension and not isinstance(self.data, bytes):
            name = self.data.url if isinstance(self.data, Link) else os.fspath(self.data)
            extension = os.path.splitext(name.partition("?")[0] if "://" in name else name)[1]
        extension = extension.lower().removeprefix(".")
        if not _EXTENSION.fullmatch(extension):
            raise BadRequest(f"media need a type such as 'jpg' or 'wav', not {brief(extension)}")
        object.__setattr__(self, "type", "jpg" if extension == "jpeg" else extension)

    @property
    def kind(self) -> str:
        """`image`, `audio`, `video` or `file`."""
        return MEDIA_KINDS.get(self.type, "file")

    def __repr__(self) -> str:
        data = f"<{len(self.data)} bytes>" if isinstance(self.data, bytes) else repr(self.data)
        return f"Media({data}, {self.type!r}{', mask=True' * self.mask})"


@dataclass(frozen=True, slots=True)
class Box:
    """A rectangle on the pictures of its row, in pixels from the top left corner."""

    x: float
    y: float
    width: float
    height: float
    label: str | int | None = None


@dataclass(frozen=True, slots=True)
class Polygon:
    """(x, y) points in pixels. One that is not `closed` is a line, or a single point."""

    points: Sequence[Sequence[float]]
    label: str | int | None = None
    closed: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "points", tuple(map(tuple, self.points)))


def checked_key(key: object) -> Key:
    if isinstance(key, str):
        try:
            if len(key.encode()) <= KEY_BYTES:
                return "".join(key)  # `str` would give the name of an enum's member.
        except UnicodeEncodeError:
            raise BadRequest(f"the key {brief(key)} is not valid Unicode") from None
        raise BadRequest(f"the key {brief(key)} is over the limit of {KEY_BYTES} bytes")
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise BadRequest(f"a key is an integer or text, not {brief(key)}")
    if not -(1 << 63) <= (number := operator.index(key)) < 1 << 63:
        raise BadRequest(f"the key {brief(number)} does not fit 64 bits; make it text")
    return number
