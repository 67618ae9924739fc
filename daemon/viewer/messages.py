"""Requests and replies, apart from any connection."""

import json
import re
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.runtime.buffers import Bytes

TEXT = "text/plain; charset=utf-8"


@dataclass(frozen=True)
class Request:
    method: str
    names: list[str]
    """The components of the path, decoded."""
    query: Mapping[str, str]
    headers: Mapping[str, str]
    """By lower-case name."""

    def number(self, name: str, default: int, most: int = 1 << 63) -> int:
        text = self.query.get(name, str(default))
        if not re.fullmatch("[0-9]{1,19}", text) or int(text) > most:
            raise BadRequest(f"{name} must be a whole number from 0 to {most}, not {brief(text)}")
        return int(text)


@dataclass
class Reply:
    body: Bytes
    type: str = TEXT
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    rest: AsyncGenerator[Bytes] | None = None
    """What follows `body`. Whoever sends the reply closes it."""


def json_reply(document: object) -> Reply:
    """In ASCII, since a name may hold bytes that are not UTF-8."""
    return Reply(json.dumps(document, allow_nan=False).encode(), "application/json")


def text_reply(text: str, status: int) -> Reply:
    return Reply(text.encode(errors="backslashreplace"), status=status)
