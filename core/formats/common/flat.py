"""What safetensors and bintensors share: a length, a header, then tensors end to end."""

import itertools
import math
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.formats.common.parsing import reserve_header
from arrayfs.core.formats.common.stored_tensors import StoredBytes, stored_array
from arrayfs.core.io.file import File
from arrayfs.core.io.source import NEARBY, ONCE
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest, TensorTable
from arrayfs.core.model.tensor import Flaw, Tensor, check_shape, flawed, item_bits
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine

LENGTH_BYTES = 8
_FIRST_PAGE = 128 * limits.KiB  # Recognising the format has fetched this much.
_PARSED_GROWTH = 12


class Slot(NamedTuple):
    """A line of a header. Offsets count from the header's end."""

    name: str
    dtype: str
    shape: Sequence[int]
    start: int
    stop: int
    flaw: Flaw | None = None


Header: TypeAlias = tuple[Mapping[str, str], Sequence[Slot]]
Parser: TypeAlias = Callable[[Bytes, int], Header]
"""Given the header's bytes and the size of the data behind them."""


async def open_flat(engine: Engine, file: File, format: str, parse: Parser) -> Checkpoint:
    async def load() -> Manifest:
        length = await _header_length(file)
        async with reserve_header(engine, size := _PARSED_GROWTH * length):
            hint = NEARBY if length <= _FIRST_PAGE else ONCE
            header = await file.read_at(LENGTH_BYTES, length, hint=hint)
            with naming(file.name):
                return await engine.compute(partial(build, header), size)

    def build(header: Bytes) -> Manifest:
        start = LENGTH_BYTES + len(header)
        metadata, slots = parse(header, file.size - start)
        table = _table(slots, partial(_tensor, engine, file, format, start))
        return Manifest(table, metadata, metadata)

    return await Checkpoint(engine, file.name, format, load, (format, *file.id)).checked()


def _table(slots: Sequence[Slot], tensor_of: Callable[[Slot], Tensor]) -> TensorTable:
    """The slots, which have passed `check_slots`, as columns."""
    numbers: dict[tuple[str, Flaw | None], int] = {}
    kind_of = array("i", (numbers.setdefault((s.dtype, s.flaw), len(numbers)) for s in slots))
    kinds = list(numbers)
    offsets = array("q", [0, *(slot.stop for slot in slots)])
    sizes = array("q", (size for slot in slots for size in slot.shape))
    axes = array("i", itertools.accumulate((len(slot.shape) for slot in slots), initial=0))

    def make(row: int, name: str) -> Tensor:
        (dtype, flaw), shape = kinds[kind_of[row]], tuple(sizes[axes[row] : axes[row + 1]])
        return tensor_of(Slot(name, dtype, shape, offsets[row], offsets[row + 1], flaw))

    size = sum(map(sys.getsizeof, (kind_of, offsets, sizes, axes, *(kind[0] for kind in kinds))))
    return TensorTable([slot.name for slot in slots], make, size)


async def _header_length(file: File) -> int:
    if file.size < LENGTH_BYTES:
        raise Damaged(f"{file.name}: truncated: {file.size} bytes cannot hold a header length")
    length = int.from_bytes(await file.read_at(0, LENGTH_BYTES), "little")
    if length > limits.TENSOR_HEADER_BYTES:
        raise Damaged(
            f"{file.name}: the header length, {length} bytes, is over the limit of "
            f"{limits.TENSOR_HEADER_BYTES} (100 MB)"
        )
    if LENGTH_BYTES + length > file.size:
        raise Damaged(
            f"{file.name}: truncated: the header length is {length} bytes, in a file of {file.size}"
        )
    return length


def check_slots(slots: Sequence[Slot], data_size: int) -> None:
    """In the order given, they must fill the data exactly."""
    position, previous, seen = 0, "the header", set()
    for name, dtype, shape, start, stop, flaw in slots:
        if name in seen:
            raise Damaged(f"duplicate tensor name {brief(name)}")
        seen.add(name)
        check_shape(name, shape)
        if start != position:
            before = f"tensor {brief(previous)}" if len(seen) > 1 else previous
            fault = "a gap, or hole," if start > position else "an overlap"
            raise Damaged(
                f"{fault} of {abs(start - position)} bytes between {before} and "
                f"tensor {brief(name)}"
            )
        if stop < start:
            raise Damaged(f"tensor {brief(name)} ends before it starts")
        if flaw is not Flaw.UNSUPPORTED:
            bits = math.prod(shape) * item_bits(dtype, flaw is Flaw.PACKED)
            if bits != 8 * (stop - start):
                raise Damaged(
                    f"tensor {brief(name)} has {stop - start} bytes, but its shape "
                    f"{brief(list(shape))} of {dtype} needs a size of {bits / 8:.15g}"
                )
        position, previous = stop, name
    if position > data_size:
        raise Damaged(f"truncated: its tensors need {position} bytes and {data_size} are there")
    if position < data_size:
        raise Damaged(f"a gap of {data_size - position} trailing bytes belongs to no tensor")


def _tensor(engine: Engine, file: File, format: str, base: int, slot: Slot) -> Tensor:
    name, shape = slot.name, tuple(slot.shape)
    opener = partial(_open, engine, file, format, base, slot)
    if not slot.flaw:
        return Tensor(name, slot.dtype, shape, opener, verbatim=(file, base + slot.start))
    subject = f"{file.name}, tensor {brief(name)}"
    if slot.flaw is Flaw.PACKED:
        reason = f"{subject}: {slot.dtype} is packed below a byte, which is not supported"
        return Tensor(name, slot.dtype, shape, opener, flaw=slot.flaw, reason=reason)
    reason = f"{subject}: the dtype {brief(slot.dtype)} is unknown"
    return flawed(name, slot.dtype, shape, slot.flaw, reason)


async def _open(engine: Engine, file: File, format: str, base: int, slot: Slot) -> Array:
    stored = StoredBytes(engine, file, range(base + slot.start, base + slot.stop))
    dtype, shape = ("uint8", [stored.size]) if slot.flaw else (slot.dtype, slot.shape)
    subject = f"{file.name}, tensor {brief(slot.name)}"
    return stored_array(engine, subject, format, stored, dtype, shape)


def frame_header(header: bytes) -> bytes:
    """With its length before it, and spaces after it that align the tensors."""
    header += b" " * (-len(header) % 8)
    if len(header) > limits.TENSOR_HEADER_BYTES:
        raise TooLarge(f"a header of {len(header)} bytes is over the limit of 100 MB")
    return len(header).to_bytes(LENGTH_BYTES, "little") + header
