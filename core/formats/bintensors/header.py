"""The bintensors header, which is bincode. Both layouts are read, and the newer one written.

Since 0.1 each name is paired with its tensor. Before, a map from names to positions followed the
list of tensors. There is no version field, so only a full parse tells them apart.
"""

from collections.abc import Mapping, Sequence

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.codecs.cursor import Cursor
from arrayfs.core.formats.common.flat import Header, Slot, check_slots
from arrayfs.core.model.tensor import check_count
from arrayfs.core.runtime.buffers import Bytes

_DTYPES = (
    *("bool", "uint8", "int8", "float8_e5m2", "float8_e4m3fn", "int16", "uint16", "float16"),
    *("bfloat16", "int32", "uint32", "float32", "float64", "int64", "uint64"),
)
_WIDTHS = {251: 2, 252: 4, 253: 8}


class NotBintensors(Damaged):
    """The header decodes in neither layout."""


class _Bincode(Cursor):
    def integer(self) -> int:
        first = self.byte()
        if first < 251:
            return first
        if first not in _WIDTHS:
            raise Damaged(f"no number starts with the byte {first}")
        return self.fixed(_WIDTHS[first])

    def count(self) -> range:
        return range(self.checked(self.integer()))

    def text(self) -> str:
        try:
            return str(self.take(self.integer()), "utf-8")
        except UnicodeDecodeError:
            raise Damaged("a name is not UTF-8") from None

    def metadata(self) -> dict[str, str]:
        present = self.byte()
        if present > 1:
            raise Damaged(f"it starts with the byte {present}")
        entries = self.count() if present else range(0)
        if len(entries) > limits.TENSORS:
            raise TooLarge(f"its metadata is over the limit of {limits.TENSORS:,} entries")
        return {self.text(): self.text() for _ in entries}

    def tensors(self) -> range:
        return range(check_count(len(self.count())))

    def slot(self, name: str) -> Slot:
        dtype, axes = self.integer(), self.count()
        if dtype >= len(_DTYPES):
            raise Damaged(f"the dtype number {dtype} is unknown")
        if len(axes) > limits.RANK:
            raise TooLarge(f"a tensor has {len(axes)} axes, over the limit of {limits.RANK}")
        shape = [self.integer() for _ in axes]
        return Slot(name, _DTYPES[dtype], shape, self.integer(), self.integer())

    def paired(self) -> list[Slot]:
        return [self.slot(self.text()) for _ in self.tensors()]

    def indexed(self) -> list[Slot]:
        slots = [self.slot("") for _ in self.tensors()]
        index = sorted((self.text(), self.integer())[::-1] for _ in self.tensors())
        if [position for position, _ in index] != list(range(len(slots))):
            raise Damaged("its index does not name each tensor once")
        return [slot._replace(name=name) for slot, (_, name) in zip(slots, index, strict=True)]


def parse_header(data: Bytes, data_size: int) -> Header:
    invalid, undecoded = None, []
    for layout in (_Bincode.paired, _Bincode.indexed):
        cursor = _Bincode(data)
        try:
            metadata, slots = cursor.metadata(), layout(cursor)
            if bytes(cursor.take(cursor.remaining)).strip(b" "):
                raise Damaged("more than padding follows its tensors")
        except (Damaged, TooLarge) as error:
            undecoded.append((cursor.position, str(error)))
            continue
        try:
            check_slots(slots, data_size)
        except Damaged as error:
            invalid = invalid or error
        else:
            return metadata, slots
    raise invalid or NotBintensors(f"not a valid bintensors header: {max(undecoded)[1]}")


def holds(dtype: str, packed: bool) -> bool:
    return dtype in _DTYPES


def write_header(metadata: Mapping[str, str], slots: Sequence[Slot]) -> bytes:
    items: list[int | str] = [1, len(metadata)] if metadata else [0]
    for pair in sorted(metadata.items()):
        items += pair
    items.append(len(slots))
    for name, dtype, shape, start, stop, _ in slots:
        items += (name, _DTYPES.index(dtype), len(shape), *shape, start, stop)
    return b"".join(map(_encode, items))


def _encode(item: int | str) -> bytes:
    if isinstance(item, str):
        return _encode(len(text := item.encode())) + text
    if item < 251:
        return bytes([item])
    marker, width = next(pair for pair in _WIDTHS.items() if not item >> 8 * pair[1])
    return bytes([marker]) + item.to_bytes(width, "little")
