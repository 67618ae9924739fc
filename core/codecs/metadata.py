"""Parsing JSON metadata, and checking its fields before they are trusted."""

import itertools
import json
from typing import Any, TypeVar

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.runtime.buffers import Bytes

T = TypeVar("T")

PARSED_GROWTH = 8  # Python objects take several times the room of their JSON.
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "a boolean"}


def parse_json(data: Bytes) -> dict[str, Any]:
    """Accepts what editors and Python write: a byte order mark, UTF-16, a bare NaN."""
    text = bytes(data)
    # Once parsed, even an empty list or object takes twenty times the room of its text.
    if len(text) > limits.CONTAINERS and text.count(b"[") + text.count(b"{") > limits.CONTAINERS:
        raise TooLarge(f"its JSON is over the limit of {limits.CONTAINERS:,} lists and objects")
    try:
        document = json.loads(text)
    except RecursionError:
        raise Damaged("its JSON is nested too deeply") from None
    except ValueError as error:
        raise Damaged(f"not valid JSON: {error}") from error
    return expect(document, dict, "its JSON")


def msgpack_guards(size: int) -> dict[str, Any]:
    """Options for unpacking `size` bytes, each of which could otherwise become a list of 64."""
    if size <= limits.CONTAINERS:
        return {}
    most, counter = max(limits.CONTAINERS, size // PARSED_GROWTH), itertools.count(1)

    def counted(container: T) -> T:
        if next(counter) > most:
            raise TooLarge(f"its msgpack is over the limit of {most:,} lists and maps")
        return container

    return {"list_hook": counted, "object_hook": counted}


def dump_json(document: object) -> bytes:
    """Strict JSON, which jq and browsers accept: NaN and the infinities become text."""
    try:
        text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return dump_json(json.loads(json.dumps(document), parse_constant=str))
    return text.encode(errors="backslashreplace") + b"\n"


def expect(value: object, kind: type[T], what: str) -> T:
    if value is None:
        raise Damaged(f"{what} is missing")
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise Damaged(f"{what} must be {_KINDS[kind]}, not {brief(value)}")
    return value


def expect_shape(
    value: object, what: str, least: int = 0, rank: int | None = None
) -> tuple[int, ...]:
    """A list of `rank` whole numbers, none below `least`."""
    items = expect(value, list, what)
    if len(items) > limits.RANK:
        raise TooLarge(f"{what} has {len(items)} axes, over the limit of {limits.RANK}")
    if rank is not None and len(items) != rank:
        raise Damaged(f"{what} has {len(items)} axes where the array has {rank}")
    sizes = tuple(expect(item, int, f"each item of {what}") for item in items)
    if any(size < least for size in sizes):
        raise Damaged(f"{what} {brief(items)} holds a number below {least}")
    if any(size > limits.FILE_BYTES for size in sizes):
        raise TooLarge(f"{what} {brief(items)} holds a number over the limit of 2^63 - 1")
    return sizes
