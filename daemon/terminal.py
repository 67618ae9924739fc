"""Text for people at a terminal, on which no stored name may act."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    print(f"arrayfs: {printable(message)}", file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(text_width, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        padded = (c + " " * (width - text_width(c)) for c, width in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()


def text_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
