"""Reading binary metadata from left to right. No length is trusted before it is checked."""

from arrayfs.core.base.errors import Damaged
from arrayfs.core.runtime.buffers import Bytes


class Cursor:
    __slots__ = ("_data", "position")

    def __init__(self, data: Bytes) -> None:
        self._data = memoryview(data)
        self.position = 0

    @property
    def remaining(self) -> int:
        return len(self._data) - self.position

    def take(self, size: int) -> memoryview:
        if size > self.remaining:
            raise Damaged(f"truncated: {size} bytes are needed where {self.remaining} are left")
        self.position += size
        return self._data[self.position - size : self.position]

    def byte(self) -> int:
        try:
            value = self._data[self.position]
        except IndexError:
            raise Damaged("truncated: it ends within a number") from None
        self.position += 1
        return value

    def fixed(self, size: int) -> int:
        """An unsigned little-endian number of `size` bytes."""
        return int.from_bytes(self.take(size), "little")

    def varint(self) -> int:
        """An unsigned base-128 number of up to 64 bits."""
        value = self.byte()
        if value < 0x80:
            return value
        value &= 0x7F
        for shift in range(7, 64, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                if value >> 64:
                    break
                return value
        raise Damaged("a varint has more than 64 bits")

    def varints(self, count: int) -> list[int]:
        return [self.varint() for _ in range(self.checked(count))]

    def checked(self, count: int) -> int:
        """`count`, if that many items of a byte or more can follow."""
        if count > self.remaining:
            raise Damaged(f"truncated: {count} items cannot fit in {self.remaining} bytes")
        return count
