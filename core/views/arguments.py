"""Parsing what follows the `=` of a view."""

import re

from arrayfs.core.errors import BadRequest, brief

_INTEGER = re.compile(r"[+-]?[0-9]+")


def split_arguments(arguments: str) -> list[str]:
    items = [item.strip() for item in arguments.split(",")]
    if len(items) > 1 and not items[-1]:
        items.pop()  # As after the last item of a tuple.
    return items


def parse_integer(text: str, what: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise BadRequest(f"{what} must be a whole number, not {brief(text)}")
    return int(text)
