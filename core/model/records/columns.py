"""`columns/`: a column of numbers, or of arrays of one shape, as an array."""

import math
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, NotFound, TooLarge, brief
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.model.content import Content, Member
from arrayfs.core.model.records.dataset import Record
from arrayfs.core.model.records.reader import RecordReader, named, naming_value
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType, little_endian
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext

_SAMPLED_RECORDS = 64
_SAMPLED_BYTES = 256 * KiB
_BATCH_RECORDS = 1024
_BATCH_BYTES = 1 * MiB
_BATCHES_AT_ONCE = 8


class ColumnsFolder(Content):
    kind = None

    def __init__(self, records: RecordReader, prefix: str = "") -> None:
        """A `/` in a key may nest, as in a record. `prefix` is the part that has been entered."""
        self.name = records.name
        self.format = records.format
        self._records = records
        self._prefix = prefix

    async def member(self, name: str) -> Content | None:
        name = self._prefix + name
        column = self._records.columns.get(name)
        if column is None:
            nests = any(key.startswith(f"{name}/") for key in self._records.columns)
            return ColumnsFolder(self._records, f"{name}/") if nests else None
        if column.sequence or not column.numeric:
            raise NotFound(f"{self.name}: the column {brief(name)} holds {column}, so is no array")
        return ColumnArray(self._records, name, *await self._sample(name))

    async def members(self) -> AsyncGenerator[Member]:
        for key in self._records.columns:
            if not key.startswith(self._prefix):
                continue
            try:
                await self.member(name := key.removeprefix(self._prefix))
            except NotFound:
                continue
            except (Damaged, TooLarge):
                pass  # The column is listed, and opening it reports the error.
            yield Member(name)

    async def _sample(self, key: str) -> tuple[tuple[int, ...], DType]:
        """No format stores the shape of a column, so the first records must tell it."""
        view, mask = self._records, {key: None}
        if not view.length:
            view = RecordReader(view.dataset)
        if not view.length:
            return (), np.dtype(np.int64)
        first = await view.outline(0, mask)
        settled = first.values[0].type.dtype if first.values else None
        if settled is not None and view.columns[key].type != "int":  # `int` may be any width.
            return (), settled
        size = sum(len(value.span) for value in first.values)
        count = max(2, min(_SAMPLED_RECORDS, _SAMPLED_BYTES // max(1, size)))
        try:
            records = await view.read(range(min(count, view.length)), mask)
        except Damaged:
            if settled is not None:
                return (), settled
            records = await view.read([0], mask)
        if settled is not None:
            return (), np.dtype(np.uint64) if any(map(_is_past_int64, records)) else settled
        rows = []
        for record in records:
            for value in record.values:
                with naming_value(record, value):
                    rows.append(_as_array(value.type.decode(value.loaded)))
        arrays = [row for row in rows if row is not None]
        dtypes = {little_endian(row.dtype) for row in arrays}
        if len(arrays) == len(records) and len({row.shape for row in arrays}) == 1:
            if len(dtypes) == 1:
                return arrays[0].shape, dtypes.pop()
            if all(dtype.kind in "biuf" for dtype in dtypes):
                for dtype in np.result_type(*dtypes), np.dtype(np.uint64):
                    if all(_holds(dtype, array) for array in arrays):
                        return arrays[0].shape, dtype
        raise NotFound(
            f"{self.name}: the column {brief(key)} is no array: its records are not numbers, "
            "differ in shape, or fit no one type"
        )


def _is_past_int64(record: Record) -> bool:
    value = record.values[0]
    try:
        return bool(value.type.decode(value.loaded) >> 63 == 1)
    except Damaged:  # The error is reported when that record is read.
        return False


def _holds(dtype: DType, array: NDArray[Any]) -> bool:
    """Whether `dtype` holds `array` exactly. NumPy calls rounding an int64 to a float safe."""
    if array.dtype == dtype or not {array.dtype.kind, dtype.kind} <= set("biuf"):
        return np.can_cast(array.dtype, dtype, "equiv")
    if array.dtype.kind in "iu" and dtype.kind != "b":
        with np.errstate(over="ignore"):
            return bool(array.astype(dtype).tolist() == array.tolist())
    return np.can_cast(array.dtype, dtype, "safe")


def _as_array(decoded: object) -> NDArray[Any] | None:
    if isinstance(decoded, np.ndarray):
        return decoded
    try:
        array = np.asarray(decoded)
    except (ValueError, OverflowError):
        return None
    if array.dtype.kind == "f" and (abs(array) >= 2.0**53).any():  # Integers may be rounded.
        items = np.array(decoded, object).ravel().tolist()
        if all(isinstance(item, int) and item >= 0 for item in items):
            return np.array(decoded, np.uint64)
        if any(isinstance(item, int) and float(item) != item for item in items):
            return None
    return array if array.dtype.kind in "biuf" else None


class ColumnArray(Array):
    def __init__(
        self, records: RecordReader, key: str, shape: tuple[int, ...], dtype: DType
    ) -> None:
        self._row_bytes = math.prod(shape) * dtype.itemsize
        self._rows = max(1, min(_BATCH_RECORDS, _BATCH_BYTES // max(1, self._row_bytes)))
        axes = [Axis(records.length, Grid(self._rows))]
        axes += [Axis(size, Grid(max(1, size))) for size in shape]
        name = f"{records.name}: column {brief(key)}"
        super().__init__(records.engine, name, records.format, axes, dtype, {})
        self._records = records
        self._key = key

    def cost(self, region: Region) -> Cost:
        rows = len(region[0])
        # A record takes about as long as decoding a KiB, however small it is.
        return Cost(-(-rows // self._rows), rows * max(KiB, self._row_bytes))

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        async def read_batch(start: int) -> None:
            part = slice(start, start + self._rows)
            records = await self._records.read(region[0][part], {self._key: None}, context=context)
            size = len(records) * self._row_bytes
            await self.engine.compute(
                lambda: self._fill(records, region[1:], out[part]), size, context
            )

        await for_each(read_batch, range(0, len(region[0]), self._rows), _BATCHES_AT_ONCE)

    def _fill(self, records: Sequence[Record], within: Region, out: NDArray[Any]) -> None:
        index = regions.as_index(within)
        are_integers = not within and self.dtype.kind in "iu"
        for row, record in enumerate(records):
            if not record.values:
                raise Damaged(f"{self.name}: record {record.number} has no such value")
            value = record.values[0]
            try:
                decoded = value.type.decode(value.loaded)
                is_plain = are_integers and type(decoded) is int
                out[row] = decoded if is_plain else self._checked(decoded)[index]
            except OverflowError as error:
                problem = Damaged(f"{brief(decoded)} does not fit the column's {self.dtype}")
                raise named(problem, record, value) from error
            except Damaged as error:
                raise named(error, record, value) from error

    def _checked(self, decoded: object) -> NDArray[Any]:
        array = _as_array(decoded)
        if array is not None and array.shape == self.shape[1:] and _holds(self.dtype, array):
            return array
        found = brief(decoded) if array is None else f"{array.dtype} of shape {array.shape}"
        raise Damaged(
            f"it holds {found}, where the column's first records hold {self.dtype} of shape "
            f"{self.shape[1:]}"
        )
