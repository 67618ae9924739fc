"""Text as editors and spreadsheets save it: the one place where bytes become characters.

A byte order mark decides the encoding. Without one it is UTF-16 or UTF-32 if zeros say so, else
UTF-8, else Windows-1252 if that reads as a Western language. Anything else has to be named.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import IO, Any

from arrayfs.core.api.datasets.sources.files import SourceFile
from arrayfs.core.api.datasets.sources.source import Warn
from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.base.limits import KiB, human_size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK = 256 * KiB
PACKED: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": zstd.open,
}
_PACKINGS = {b"\x1f\x8b": "gz", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zst"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ZEROS = {"x000": "utf-32-le", "000x": "utf-32-be", "x0": "utf-16-le", "0x": "utf-16-be"}
_UTF8_SEQUENCE = re.compile(  # Only the likely ones: "é »" in Windows-1252 is valid UTF-8 too.
    rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]|(?:[\xe0-\xef][\x80-\xbf]{2}){2}"
)
# What Cyrillic, Japanese, Polish or an old Mac's text looks like when taken for Windows-1252.
_NOT_WESTERN = re.compile(
    "[À-ÖØ-öø-ÿ]{4}|[a-z][ŽŠŒŸÀ-ÖØ-Þ]|[a-zA-Z][ƒ†‡ˆ‰˜¢-¥¦¨¬¯±³¸¹¼-¿][a-z]|[ƒ‚][^ ][ƒ‚]"
)
_LINE_END = re.compile("\r\n|\r|\n")


def read_text(file: SourceFile, encoding: str | None, warn: Warn) -> Generator[str]:
    """The text of a file, which may be compressed, in pieces."""
    with file.open() as raw:
        start = raw.read(10)
        raw.seek(0)
        packing = next((kind for magic, kind in _PACKINGS.items() if start.startswith(magic)), "")
        if packing == "bz2" and start[4:] != b"1AY&SY":  # Its first bytes could be a word.
            packing = ""
        stream: IO[bytes] = PACKED[packing](raw) if packing else raw
        try:
            yield from decode(iter(partial(stream.read, _CHUNK), b""), file.name, encoding, warn)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise Damaged(f"{file.name}: cannot be read to its end: {error}") from error


def decode(chunks: Iterable[bytes], name: str, encoding: str | None, warn: Warn) -> Iterator[str]:
    decoder = _Decoder(name, encoding, warn)
    is_first = True
    for chunk in chunks:
        text = decoder.feed(chunk)
        yield text.lstrip("\ufeff") if is_first else text
        is_first = False
    yield decoder.feed(b"")


def plain_text(data: bytes, name: str, encoding: str | None, warn: Warn) -> str:
    """A small file whole, with Unix line ends."""
    return _LINE_END.sub("\n", "".join(decode([data] if data else [], name, encoding, warn)))


class _Decoder:
    def __init__(self, name: str, encoding: str | None, warn: Warn) -> None:
        self._name, self._warn = name, warn
        self._encoding = encoding or ""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._line = 1
        self._may_switch = self._guessed = False

    def feed(self, chunk: bytes) -> str:
        """An empty `chunk` is the end."""
        self._decoder = self._decoder or self._choose(chunk)
        try:
            text = self._decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if self._may_switch and before.isascii():
                return self._switch(error.object)
            byte = f"the byte 0x{error.object[error.start]:02x}"
            valid = "UTF-8 or Windows-1252" if self._guessed else error.encoding.upper()
            text = before.decode("latin-1" if self._guessed else error.encoding, "replace")
            raise self._refuse(text, f"{byte} is not valid {valid} here") from None
        except UnicodeError as error:
            raise self._refuse("", str(error)) from None
        if (at := text.find("\0")) >= 0:
            raise self._refuse(text[:at], "it holds a zero byte, so it may be no text at all")
        if self._guessed:
            if mixed := _UTF8_SEQUENCE.search(chunk):
                raise self._refuse(text[: mixed.start()], "this is UTF-8, but other lines are not")
            if odd := _NOT_WESTERN.search(text):
                seen = brief(text[max(0, odd.start() - 8) : odd.end() + 8])
                raise self._refuse(text[: odd.start()], f"not UTF-8; in Windows-1252 it is {seen}")
        self._may_switch &= text.isascii()
        self._line += _count_lines(text)
        return text

    def _choose(self, start: bytes) -> codecs.IncrementalDecoder:
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise Damaged(f"{self._name}: a workbook or an archive, not text; save it as CSV")
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "")
        zeros = "".join("x" if byte else "0" for byte in start[:4])
        self._encoding = marked or self._encoding or _ZEROS.get(zeros) or _ZEROS.get(zeros[:2], "")
        self._may_switch = not self._encoding
        return codecs.getincrementaldecoder(self._encoding or "utf-8")()

    def _switch(self, rest: bytes) -> str:
        """All so far was ASCII, which reads the same either way."""
        self._decoder = codecs.getincrementaldecoder("cp1252")()
        self._may_switch, self._guessed = False, True
        text = self.feed(rest)
        self._warn(f"{self._name}: not UTF-8, so read as Windows-1252; --encoding names another")
        return text

    def _refuse(self, before: str, cause: str) -> Damaged:
        return Damaged(
            f"{self._name}, line {self._line + _count_lines(before)}: {cause}; "
            "save the file as UTF-8, or name its encoding with --encoding"
        )


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def split_lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    """With their ends. In a file whose lines end in CRLF or CR, those all become LF."""
    held: list[str] = []
    size, ending = 0, ""
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) > limits.TEXT_ROW_BYTES:
            raise TooLarge(f"{name}: a line is over {human_size(limits.TEXT_ROW_BYTES)} long")
        if not _LINE_END.search(piece):
            continue
        lines = io.StringIO("".join(held), newline="").readlines()
        held = [] if lines[-1].endswith("\n") else [lines.pop()]
        size = sum(map(len, held))
        if lines and not ending:
            ending = "\r\n" if lines[0].endswith("\r\n") else lines[0][-1]
        if ending != "\n":
            lines = [
                line.removesuffix(ending) + "\n" if line.endswith(ending) else line
                for line in lines
            ]
        yield from lines
    if last := "".join(held).removesuffix("\x1a"):  # DOS ends a file so.
        yield last
