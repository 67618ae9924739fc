"""`stream.jsonl` and `data.jsonl`: a record a line. Binary values are named, not fetched."""

import json
from collections.abc import Sequence
from typing import Any

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.encodings.record_streams import Encoder, SizedFile, StreamFile
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.model.content import Encoding
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import named, padded
from arrayfs.core.model.records.records import Records, path_of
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
        fields: dict[str, Any] = {key: [] for key in record.lengths}
        for value in record.values:
            try:
                shown = _shown(stem, value)
            except (Damaged, TooLarge) as error:
                raise named(error, record, value) from error
            if value.item is None:
                fields[value.key] = shown
            else:
                fields[value.key].append(shown)
        if _KEY in fields:  # The column makes way, as it would in a folder.
            fields["%5F" + _KEY[1:]] = fields.pop(_KEY)
        # In ASCII, because some readers end a line at U+2028 too.
        return json.dumps({_KEY: stem} | dict(sorted(fields.items()))) + "\n"


def _is_inline(value: Value) -> bool:
    return value.type.extension in _INLINE and not value.type.is_opaque


def _shown(stem: str, value: Value) -> Any:
    if not _is_inline(value):
        return f"records/{stem}/{path_of(value)}"
    if value.type.extension == "txt":
        return decode_text(value.loaded)
    return jsonable(value.type.decode(value.loaded))


async def _stream(records: Records) -> File:
    return StreamFile(JsonLines(records))


JSONL_ENCODINGS = [
    Encoding("stream.jsonl", Records, _stream),
    Encoding("data.jsonl", Records, lambda records: SizedFile.measure(JsonLines(records))),
]
