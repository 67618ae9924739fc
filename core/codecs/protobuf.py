"""Protobuf's wire format, without schemas. Nothing is copied, and any fault is Damaged."""

from collections.abc import Iterator

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs.cursor import Cursor
from arrayfs.core.runtime.buffers import Bytes

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


def fields(data: Bytes) -> Iterator[tuple[int, int, int | memoryview]]:
    """Each field's number, wire type and value: bytes for BYTES, else an unsigned number."""
    cursor = Cursor(data)
    while cursor.remaining:
        number, wire = divmod(cursor.varint(), 8)
        if not number or wire not in (VARINT, FIXED64, BYTES, FIXED32):
            raise Damaged(f"not a protobuf message: it has field {number} of wire type {wire}")
        if wire == VARINT:
            yield number, wire, cursor.varint()
        elif wire == BYTES:
            yield number, wire, cursor.take(cursor.varint())
        else:
            yield number, wire, cursor.fixed(8 if wire == FIXED64 else 4)


def signed(value: int) -> int:
    """The value of an int64 or int32 field."""
    return value - (1 << 64) if value >= 1 << 63 else value


class Message:
    """A small message, by field number. Submessages are parsed only when asked for."""

    __slots__ = ("_fields",)

    def __init__(self, data: Bytes) -> None:
        self._fields: dict[int, list[int | memoryview]] = {}
        for number, _, value in fields(data):
            self._fields.setdefault(number, []).append(value)

    def integer(self, number: int, default: int = 0) -> int:
        value = self._fields.get(number, [default])[-1]
        if not isinstance(value, int):
            raise Damaged(f"protobuf field {number} holds bytes where a number is expected")
        return signed(value)

    def blobs(self, number: int) -> list[memoryview]:
        values = self._fields.get(number, [])
        blobs = [value for value in values if not isinstance(value, int)]
        if len(blobs) < len(values):
            raise Damaged(f"protobuf field {number} holds a number where bytes are expected")
        return blobs

    def message(self, number: int) -> "Message":
        """Empty if it is absent. Repeats are merged, as protobuf asks."""
        return Message(b"".join(self.blobs(number)))

    def messages(self, number: int) -> list["Message"]:
        return [Message(blob) for blob in self.blobs(number)]
