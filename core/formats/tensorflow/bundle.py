"""TensorFlow's tensor bundle: `PREFIX.index` and `PREFIX.data-00000-of-0000N`."""

import dataclasses
import math
import struct
from collections.abc import Mapping, Sequence
from functools import partial

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.checksums import crc32c, mask
from arrayfs.core.codecs.cursor import Cursor
from arrayfs.core.codecs.protobuf import Message
from arrayfs.core.formats.common.parsing import reserve_header
from arrayfs.core.formats.common.stored_tensors import StoredBytes, stored_array
from arrayfs.core.formats.lfs.pointer import refuse_pointer
from arrayfs.core.formats.tensorflow.table import read_table
from arrayfs.core.io.checked import Algorithm
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest, TensorTable
from arrayfs.core.model.sliced import SlicedArray, check_cover
from arrayfs.core.model.tensor import (
    Checksum,
    Flaw,
    Tensor,
    check_count,
    check_shape,
    flawed,
    item_bits,
)
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.engine import Engine

INDEX_SUFFIX = ".index"

_MASKED_CRC32C = Algorithm("CRC-32C", 0x82F63B78, crc32c, mask)
_PARSED_GROWTH = 30
_ENTRY_BYTES = 400  # The tensors keep the parsed index alive.
_MOST_SHARDS = 99_999  # Their names have five digits.
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    # The quantized types, which are shown as their stored integers.
    11: "int8",
    12: "uint8",
    13: "int32",
    15: "int16",
    16: "uint16",
}
_NOT_NUMERIC = {7: "string", 20: "resource", 21: "variant"}
_UNSUPPORTED = {29: "int4", 30: "uint4", 31: "int2", 32: "uint2", 33: "float4_e2m1fn"}


async def open_bundle(folder: Folder, name: str, index: File) -> Checkpoint:
    """`index` is `name` in `folder`."""
    await refuse_pointer(index)
    if index.size > limits.TENSOR_HEADER_BYTES:
        raise TooLarge(f"{index.name}: an index of {index.size} bytes is over the limit of 100 MB")

    async def load() -> Manifest:
        async with reserve_header(folder.engine, _PARSED_GROWTH * index.size):
            return await _read_manifest(folder, name, index)

    return await Checkpoint(folder.engine, index.name, "tensorflow", load).checked()


async def _read_manifest(folder: Folder, name: str, index: File) -> Manifest:
    engine, data = folder.engine, await index.read_at(0, index.size)
    with naming(index.name):
        table = await engine.compute(partial(read_table, data), _PARSED_GROWTH * index.size)
        header = Message(table.get(b"", b""))
        if bytes(table.get(b"", b"")[:1]) != b"\x08":  # A bundle starts with its shard count.
            raise Damaged("not a tensor bundle; the format before TensorFlow 0.12 is not supported")
        count = header.integer(1)
        if not 0 < count <= _MOST_SHARDS:
            raise Damaged(f"its header gives {count} data shards")

    async def find(number: int) -> File:
        shard = f"{name.removesuffix(INDEX_SUFFIX)}.data-{number:05}-of-{count:05}"
        if file := await folder.file(shard):
            return file
        raise Damaged(f"{index.name}: its shard {shard} is missing")

    shards = await gather(find, range(count))
    bundle = _Bundle(engine, index.name, table, shards, big_endian=header.integer(2) == 1)
    try:
        with naming(index.name):
            tensors = await engine.compute(bundle.tensors, _PARSED_GROWTH * index.size)
    except Damaged:
        await gather(refuse_pointer, shards)  # A likelier cause of a short shard.
        raise
    return Manifest(tensors)


@dataclasses.dataclass(frozen=True)
class _Bundle:
    engine: Engine
    name: str
    table: Mapping[bytes, memoryview]
    shards: Sequence[File]
    big_endian: bool

    def tensors(self) -> TensorTable:
        # Keys that start with a zero byte hold slices.
        keys = [key for key in self.table if key and key[0]]
        check_count(len(keys))
        return TensorTable.of([self._tensor(key) for key in keys], _ENTRY_BYTES * len(self.table))

    def _tensor(self, key: bytes) -> Tensor:
        name = key.decode(errors="surrogateescape")
        subject = f"{self.name}, tensor {brief(name)}"
        with naming(f"tensor {brief(name)}"):
            entry = Message(self.table[key])
            code, shape = entry.integer(1), check_shape(name, _shape(entry))
            slices = entry.messages(7)
            if code not in _DTYPES:
                return self._unshown(name, subject, entry, shape, bool(slices))
            dtype = _DTYPES[code]
            extents = [_extents(each, len(shape)) for each in slices]
            boxes = [_box(each, shape) for each in extents] or [regions.whole(shape)]
            if slices:
                check_cover(shape, boxes)
            entries = [self._slice(key, each) for each in extents] or [entry]
            pieces = []
            for box, piece in zip(boxes, entries, strict=True):
                if piece.integer(1) != code or tuple(_shape(piece)) != regions.shape_of(box):
                    raise Damaged("the dtype or shape of a slice disagrees with the tensor's")
                shard, part = self._place(piece)
                if len(part) != (size := regions.count(box) * item_bits(dtype) // 8):
                    raise Damaged(f"it has {len(part)} bytes, but its shape needs {size}")
                where = f"{shard.name}, tensor {brief(name)}, bytes {part.start} to {part.stop}"
                checksum = _checksum(where, piece, shard, part, not slices and not self.big_endian)
                pieces.append((box, shard, part, checksum))

        async def open_array() -> Array:
            arrays = []
            for box, shard, part, checksum in pieces:
                file = StoredBytes(self.engine, shard, part, checksum)
                sizes = regions.shape_of(box)
                array = stored_array(
                    self.engine, subject, "tensorflow", file, dtype, sizes, None, self.big_endian
                )
                arrays.append((box, array))
            return SlicedArray(shape, arrays) if len(arrays) > 1 else arrays[0][1]

        return Tensor(name, dtype, shape, open_array, checksums=[piece[3] for piece in pieces])

    def _unshown(
        self, name: str, subject: str, entry: Message, shape: tuple[int, ...], sliced: bool
    ) -> Tensor:
        code, checksums = entry.integer(1), []
        dtype = _NOT_NUMERIC.get(code) or _UNSUPPORTED.get(code) or f"type {code}"
        if not sliced:
            shard, part = self._place(entry)
            checksum = _checksum(subject, entry, shard, part, False)
            if code not in _NOT_NUMERIC:
                checksums.append(checksum)
            elif dtype == "string" and len(part) <= limits.METADATA_BYTES:
                opener = partial(_strings_as_summed, subject, shard, part, math.prod(shape))
                checksums.append(dataclasses.replace(checksum, open=opener))
        flaw = Flaw.NOT_NUMERIC if code in _NOT_NUMERIC else Flaw.UNSUPPORTED
        reason = f"{subject}: a tensor of {dtype} cannot be shown as an array"
        return flawed(name, dtype, shape, flaw, reason, checksums)

    def _place(self, entry: Message) -> tuple[File, range]:
        number, start, size = entry.integer(3), entry.integer(4), entry.integer(5)
        if not 0 <= number < len(self.shards) or min(start, size) < 0:
            raise Damaged(f"it is put at byte {start} of shard {number}, with {size} bytes")
        shard = self.shards[number]
        if start + size > shard.size:
            raise Damaged(f"{shard.name} is truncated: it has {shard.size} of {start + size} bytes")
        return shard, range(start, start + size)

    def _slice(self, key: bytes, extents: Sequence[tuple[int, int]]) -> Message:
        escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(c, bytes([c])) for c in key)
        rank = bytes([1, len(extents)]) if extents else b"\0"
        numbers = b"".join(_ordered(number) for extent in extents for number in extent)
        value = self.table.get(b"\0" + escaped + b"\0\1" + rank + numbers)
        if value is None:
            raise Damaged("one of its slices is missing from the index")
        return Message(value)


def _shape(entry: Message) -> list[int]:
    return [axis.integer(1) for axis in entry.message(2).messages(2)]


def _extents(piece: Message, rank: int) -> list[tuple[int, int]]:
    """Start and length on each axis. A length of -1 is the whole axis."""
    extents = [(axis.integer(1), axis.integer(2, -1)) for axis in piece.messages(1)]
    if len(extents) != rank or any(start < 0 or length < -1 for start, length in extents):
        raise Damaged("a slice does not fit the tensor's shape")
    return extents


def _box(extents: Sequence[tuple[int, int]], shape: Sequence[int]) -> Region:
    return tuple(
        range(size) if length < 0 else range(start, start + length)
        for (start, length), size in zip(extents, shape, strict=True)
    )


def _ordered(number: int) -> bytes:
    """TensorFlow's order-preserving code, for -1 and above."""
    if number < 0:
        return b"\x7f"
    width = number.bit_length() // 7 + 1
    return (number | ((1 << width) - 1) << 7 * width).to_bytes(width, "big")


def _checksum(subject: str, entry: Message, shard: File, part: range, of_data: bool) -> Checksum:
    async def open_part() -> File:
        return shard.section(part.start, part.stop)

    return Checksum(subject, _MASKED_CRC32C, entry.integer(6), len(part), open_part, of_data)


async def _strings_as_summed(subject: str, shard: File, part: range, count: int) -> File:
    """Their lengths are stored as varints, but summed as 32-bit numbers."""
    cursor = Cursor(await shard.read_at(part.start, len(part)))
    with naming(subject):
        lengths = [length & 0xFFFFFFFF for length in cursor.varints(count)]
    return BytesFile(subject, struct.pack(f"<{count}I", *lengths) + cursor.take(cursor.remaining))
