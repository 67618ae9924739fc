"""Text as editors and spreadsheets save it: the one place where bytes become characters.

Text is Unicode or Windows-1252. Other encodings cannot be told apart reliably in a short file, so
the user has to name them.
"""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import IO, Any

import chardet

from arrayfs.core.api.datasets.sources.files import SourceFile
from arrayfs.core.api.datasets.sources.source import Warn
from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import KiB, human_size
from arrayfs.core.codecs.compression import zstd

_CHUNK = 256 * KiB
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": zstd.open,
}
_MAGIC = {b"\x1f\x8b": "gz", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zst"}
_MARKED = ["utf-8-sig", "utf-16", "utf-32"]  # These begin with a byte order mark.
_UNICODE = [*_MARKED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
_LEGACY = [
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp866"),
    *("cp874", "cp932", "cp949", "big5", "euc-jp", "gb18030", "iso8859-2", "koi8-r", "mac-roman"),
]
_TIE = 0.012  # With only a few accents to go by, a wrong encoding often scores this much higher.
_MARK = re.compile(rb"\xef\xbb\xbf|\xff\xfe(\0\0)?|(\0\0)?\xfe\xff")
_CONTROL = re.compile(rb"[\1-\x08\x0e-\x1f]")
_LONG_ASCII = re.compile(rb"([\1-\x7f]{16})[\1-\x7f]+([\1-\x7f]{16})")
# This matches only the common sequences, because "é »" in Windows-1252 is valid UTF-8 too.
_UTF8_SEQUENCE = re.compile(
    rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]|(?:[\xe0-\xef][\x80-\xbf]{2}){2}"
)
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


def _decode(stream: IO[bytes], name: str, given: str | None, warn: Warn) -> Iterator[str]:
    def refusal(before: str, cause: str) -> Damaged:
        return Damaged(
            f"{name}, line {line + _count_lines(before)}: {cause}; "
            "save the file as UTF-8, or name its encoding with --encoding"
        )

    def check_unmixed(data: bytes) -> None:
        if mixed := _UTF8_SEQUENCE.search(data):
            before = data[: mixed.start()].decode("latin-1")
            raise refusal(before, "this is UTF-8, but other lines are not")

    if (chunk := stream.read(_CHUNK)).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Damaged(f"{name}: a workbook or an archive, not text; save it as CSV")
    line = 1
    # Plain ASCII says nothing about the encoding, so the choice waits for the first other byte.
    while chunk and chunk.isascii() and b"\0" not in chunk and not given:
        yield (text := chunk.decode())
        line, chunk = line + _count_lines(text), stream.read(_CHUNK)
    if not (chunk := chunk + stream.read(_CHUNK)):
        return
    found = _detect(chunk)
    encoding = given if given and found not in _MARKED else found
    if is_assumed := not given and found not in _UNICODE:
        check_unmixed(chunk)
        if found != "cp1252":
            before = re.split(rb"[\x80-\xff]", chunk, maxsplit=1)[0].decode()
            raise refusal(before, f"not UTF-8, and perhaps {found}")
        warn(f"{name}: not UTF-8, so read as Windows-1252; --encoding names another")
    decoder, mark = codecs.getincrementaldecoder(encoding)(), "\ufeff"
    for data in itertools.chain([chunk], iter(partial(stream.read, _CHUNK), b""), [b""]):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            byte = f"the byte 0x{error.object[error.start]:02x}"
            valid = encoding.upper().removesuffix("-SIG")
            raise refusal(before, f"{byte} is not valid {valid} here") from None
        except UnicodeError as error:
            raise refusal("", str(error)) from None
        if (at := text.find("\0")) >= 0:
            raise refusal(text[:at], "it holds a zero byte, so it may be no text at all")
        if is_assumed:
            check_unmixed(data)
        yield text.lstrip(mark)
        line, mark = line + _count_lines(text), ""


def _detect(data: bytes) -> str:
    """The encoding that chardet finds likeliest. Windows-1252 wins a tie, or if it reads alike."""
    # Long runs of ASCII would drown out the evidence, and chardet takes controls for binary data.
    sample = data if b"\0" in data else _LONG_ASCII.sub(rb"\1 \2", _CONTROL.sub(b"", data))
    if mark := _MARK.match(data):  # chardet would disregard the mark if a later byte were damaged.
        sample = mark[0]
    found = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_UNICODE + _LEGACY, compat_names=False
    )
    scores = {each["encoding"] or "utf-8": each["confidence"] for each in found}
    best = [name for name, score in scores.items() if score == found[0]["confidence"]]
    if best[0] in _UNICODE:
        return best[0]
    western = sample.decode("cp1252", "replace")
    rivals = [name for name in best if sample.decode(name, "replace") != western]
    return rivals[0] if rivals and scores[best[0]] - scores.get("cp1252", 0) > _TIE else "cp1252"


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
