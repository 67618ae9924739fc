"""`stream.jsonl` and `data.jsonl`: a record a line. Binary values are named, not fetched."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.encodings.record_layout import Encoder
from arrayfs.core.encodings.record_streams import encodings_of
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import named, padded
from arrayfs.core.model.records.records import path_of
from arrayfs.core.model.records.values import decode_text, jsonable

_KEY = "__key__"
_INLINE = ("txt", "json")


class JsonLines(Encoder):
    suffix = "jsonl"

    def to_load(self, record: Record) -> Sequence[Value]:
        return [value for value in record.values if _is_inline(value)]

    def encode(self, records: list[Record]) -> File:
        return BytesFile(self.records.name, "".join(map(self._line, records)).encode())

    def _line(self, record: Record) -> str:
        stem = padded(record.number, self.records.dataset.length)
        fields = record.as_dict(partial(_shown, stem))
        if _KEY in fields:  # A column of that name is escaped, as it is in a folder.
            fields["%5F" + _KEY[1:]] = fields.pop(_KEY)
        # In ASCII, because some readers end a line at U+2028 too.
        return json.dumps({_KEY: stem} | dict(sorted(fields.items()))) + "\n"


def _is_inline(value: Value) -> bool:
    return value.type.extension in _INLINE and not value.type.is_opaque


def _shown(stem: str, record: Record, value: Value) -> Any:
    if not _is_inline(value):
        return f"records/{stem}/{path_of(value)}"
    try:
        if value.type.extension == "txt":
            return decode_text(value.loaded)
        return jsonable(value.type.decode(value.loaded))
    except (Damaged, TooLarge) as error:
        raise named(error, record, value) from error


JSONL_ENCODINGS = encodings_of(JsonLines)
