"""LevelDB's sorted table, in which TensorFlow keeps a checkpoint's index."""

from collections.abc import Iterator

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, naming
from arrayfs.core.codecs.checksums import masked_crc32c
from arrayfs.core.codecs.cursor import Cursor
from arrayfs.core.runtime.buffers import Bytes

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_SNAPPY_GROWTH = 22  # Three bytes can copy 64.


def read_table(data: Bytes) -> dict[bytes, memoryview]:
    return _Table(memoryview(data)).read()


class _Table:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        # Shared prefixes, Snappy and repeated blocks each let a small table mean a huge one.
        self._allowance = 2 * limits.TENSOR_HEADER_BYTES

    def read(self) -> dict[bytes, memoryview]:
        if len(self._data) < _FOOTER_BYTES or self._data[-len(MAGIC) :] != MAGIC:
            raise Damaged("truncated, or no TensorFlow index: it does not end in a table's footer")
        footer = Cursor(self._data[-_FOOTER_BYTES:])
        self._block(footer)  # The meta index is empty, but has a checksum.
        entries: dict[bytes, memoryview] = {}
        for _, handle in self._entries(self._block(footer)):
            for key, value in self._entries(self._block(Cursor(handle))):
                if key in entries:
                    raise Damaged(f"duplicate key {key[:80]!r}")
                entries[key] = value
        return entries

    def _block(self, handle: Cursor) -> memoryview:
        start, size = handle.varints(2)
        with naming(f"the block at byte {start}"):
            if start + size + _TRAILER_BYTES > len(self._data) - _FOOTER_BYTES:
                raise Damaged("it reaches past the table's end")
            self._spend(size)
            block = self._data[start : start + size + _TRAILER_BYTES]
            if masked_crc32c(block[:-4]) != int.from_bytes(block[-4:], "little"):
                raise Damaged("its CRC-32C checksum does not match")
            if block[size] > 1:
                raise Damaged(f"compression type {block[size]} is unknown")
            return self._unsnappy(block[:size]) if block[size] else block[:size]

    def _unsnappy(self, data: memoryview) -> memoryview:
        import cramjam

        size = Cursor(data).varint()
        if size > _SNAPPY_GROWTH * len(data):
            raise Damaged(f"{len(data)} bytes of Snappy data cannot hold {size}")
        self._spend(size)
        try:
            return memoryview(bytes(cramjam.snappy.decompress_raw(bytes(data))))
        except cramjam.DecompressionError as error:
            raise Damaged(f"the Snappy data is damaged: {error}") from error

    def _entries(self, block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
        end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
        if end < 0:
            raise Damaged("a block is shorter than its list of restarts")
        cursor, key = Cursor(block[:end]), b""
        while cursor.remaining:
            shared, fresh, length = cursor.varints(3)
            if shared > len(key):
                raise Damaged("a key shares more than the key before it has")
            self._spend(shared + 100)
            key = key[:shared] + cursor.take(fresh)
            yield key, cursor.take(length)

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise TooLarge("decoded, the index is over the limit of 200 MB")
