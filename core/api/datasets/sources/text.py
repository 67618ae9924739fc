"""Text as editors and spreadsheets save it: the one place where bytes become characters.

Text is Unicode or Windows-1252. Other encodings cannot be told apart reliably in a short file, so
the user has to name them.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any

import chardet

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
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": zstd.open,
}
_MAGIC = {b"\x1f\x8b": "gz", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zst"}
_LEGACY_ENCODINGS = [
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp866"),
    *("cp874", "cp932", "cp949", "big5", "euc-jp", "gb18030", "iso8859-2", "koi8-r", "mac-roman"),
]
_CONFIDENCE_MARGIN = 0.015  # With less, files of a few Western names begin to be refused.
_SAMPLE_BYTES = 64 * KiB
_LONG_ASCII = re.compile(rb"([\0-\x7f]{16})[\0-\x7f]+([\0-\x7f]{16})")
# This matches only the common sequences, because "é »" in Windows-1252 is valid UTF-8 too.
_UTF8_SEQUENCE = re.compile(
    rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]|(?:[\xe0-\xef][\x80-\xbf]{2}){2}"
)
_ASSUMED = "not UTF-8, so read as Windows-1252; --encoding names another"
_LINE_END = re.compile("\r\n|\r|\n")


def read_text(file: SourceFile, encoding: str | None, warn: Warn) -> Generator[str]:
    """The text of a file, which may be compressed, in pieces."""
    with file.open() as raw:
        start = raw.read(10)
        raw.seek(0)
        codec = next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), "")
        if codec == "bz2" and start[4:] != b"1AY&SY":  # "BZh" could also be the start of a text.
            codec = ""
        stream: IO[bytes] = DECOMPRESSORS[codec](raw) if codec else raw
        try:
            yield from _decode(stream, file.name, encoding, warn)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise Damaged(f"{file.name}: cannot be read to its end: {error}") from error


def plain_text(data: bytes, name: str, encoding: str | None, warn: Warn) -> str:
    """The whole text of a small file, with Unix line ends."""
    return _LINE_END.sub("\n", "".join(_decode(io.BytesIO(data), name, encoding, warn)))


def _decode(stream: IO[bytes], name: str, encoding: str | None, warn: Warn) -> Iterator[str]:
    if (chunk := stream.read(_CHUNK)).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Damaged(f"{name}: a workbook or an archive, not text; save it as CSV")
    decoder = _Decoder(name, chunk, encoding, warn)
    yield decoder.feed(chunk).lstrip("\ufeff")
    while chunk:
        yield decoder.feed(chunk := stream.read(_CHUNK))


class _Decoder:
    def __init__(self, name: str, start: bytes, given: str | None, warn: Warn) -> None:
        self._name, self._warn = name, warn
        unicode = json.detect_encoding(start)  # It tells UTF-8, UTF-16 and UTF-32 apart.
        has_bom = unicode in ("utf-8-sig", "utf-16", "utf-32")
        encoding = given if given and not has_bom else unicode
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._may_be_legacy, self._is_legacy = unicode == "utf-8" and not given, False
        self._line, self._sample = 1, b""

    def feed(self, chunk: bytes) -> str:
        """An empty `chunk` ends the text."""
        try:
            text = self._decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if self._may_be_legacy and before.isascii():  # All so far reads the same either way.
                self._decoder = codecs.getincrementaldecoder("cp1252")()
                self._may_be_legacy, self._is_legacy = False, True
                text = self.feed(error.object)
                self._warn(f"{self._name}: {_ASSUMED}")
                return text
            byte = f"the byte 0x{error.object[error.start]:02x}"
            valid = "UTF-8 or Windows-1252" if self._is_legacy else error.encoding.upper()
            text = before.decode("latin-1" if self._is_legacy else error.encoding, "replace")
            raise self._refuse(text, f"{byte} is not valid {valid} here") from None
        except UnicodeError as error:
            raise self._refuse("", str(error)) from None
        if (at := text.find("\0")) >= 0:
            raise self._refuse(text[:at], "it holds a zero byte, so it may be no text at all")
        if self._is_legacy:
            self._check_windows_1252(chunk, text)
        self._may_be_legacy &= text.isascii()
        self._line += _count_lines(text)
        return text

    def _check_windows_1252(self, chunk: bytes, text: str) -> None:
        """Nearly any bytes decode as Windows-1252, so the text may still be garbled."""
        if mixed := _UTF8_SEQUENCE.search(chunk):
            raise self._refuse(text[: mixed.start()], "this is UTF-8, but other lines are not")
        if len(self._sample) >= _SAMPLE_BYTES or not (first := re.search(rb"[\x80-\xff]", chunk)):
            return
        # Long runs of ASCII would drown out the evidence, and chardet takes controls for binary.
        self._sample += _LONG_ASCII.sub(rb"\1 \2", re.sub(rb"[\0-\x08\x0e-\x1f]", b"", chunk))
        if likelier := _likelier_encoding(self._sample):
            seen = brief(text[max(0, first.start() - 8) : first.end() + 12])
            cause = f"not UTF-8, and perhaps {likelier}; in Windows-1252 it is {seen}"
            raise self._refuse(text[: first.start()], cause)

    def _refuse(self, before: str, cause: str) -> Damaged:
        return Damaged(
            f"{self._name}, line {self._line + _count_lines(before)}: {cause}; "
            "save the file as UTF-8, or name its encoding with --encoding"
        )


def _likelier_encoding(sample: bytes) -> str | None:
    """The encoding that chardet clearly prefers to Windows-1252, if there is one.

    With only a few accents to go by, it often scores a wrong one just above Windows-1252.
    """
    found = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_LEGACY_ENCODINGS)
    scores = {each["encoding"] or "ascii": each["confidence"] for each in found}
    best, text = max(scores.values()), sample.decode("cp1252")
    close = [name for name, score in scores.items() if score >= best - _CONFIDENCE_MARGIN]
    reads_alike = any(sample.decode(name, "replace") == text for name in close)
    return None if reads_alike and scores.get("Windows-1252", 0) >= best / 2 else next(iter(scores))


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def split_lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    """The lines with their endings. If the first ends in CRLF or CR, that ending becomes LF."""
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
    if last := "".join(held).removesuffix("\x1a"):  # DOS ends a file with this character.
        yield last
