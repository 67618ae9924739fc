"""Parquet and Arrow files, a few rows at a time. They need pyarrow, which is optional."""

import json
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from arrayfs.core.api.datasets.sources.features import Features
from arrayfs.core.api.datasets.sources.files import SourceFile
from arrayfs.core.api.datasets.sources.source import ReadState
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.base.limits import MiB

_BATCH_ROWS = 2048
_BATCH_BYTES = 8 * MiB


@contextmanager
def _opened(file: SourceFile) -> Iterator[BinaryIO]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise BadRequest(
            f"{file.name}: reading it needs pyarrow: pip install 'arrayfs[parquet]'"
        ) from None
    with file.open() as stream:
        try:
            yield stream
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Damaged(f"{file.name}: not readable as Parquet or Arrow: {cause}") from error


def count_parquet_rows(file: SourceFile) -> int:
    with _opened(file) as stream:
        import pyarrow.parquet

        return int(pyarrow.parquet.read_metadata(stream).num_rows)


def arrow_rows(file: SourceFile, state: ReadState, declared: Any) -> Generator[dict[str, Any]]:
    """`declared` are the features to go by if the file names none."""
    state.start_file(file.name, "row")
    with _opened(file) as stream:
        schema, batches = _batches(stream)
        for name, count in Counter(schema.names).items():
            if count > 1:
                raise Damaged(f"{file.name}: {count} columns are called {brief(name)}")
        with suppress(KeyError, TypeError, ValueError):
            declared = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        features = Features(declared, file, state)
        for batch in batches:
            step = max(1, min(_BATCH_ROWS, _BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
            for start in range(0, len(batch), step):
                columns = list(map(_column_values, batch.slice(start, step).columns))
                for values in zip(*columns, strict=True):
                    state.position += 1
                    yield features.apply(dict(zip(schema.names, values, strict=True)))


def _batches(stream: BinaryIO) -> tuple[Any, Iterator[Any]]:
    import pyarrow.parquet

    magic = stream.read(6)
    stream.seek(0)
    if magic == b"ARROW1":
        whole = pyarrow.ipc.open_file(stream)
        return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
    if magic.startswith(b"\xff\xff\xff\xff"):
        reader = pyarrow.ipc.open_stream(stream)
        return reader.schema, iter(reader)
    # With a buffer size, a row group is read a page at a time rather than whole.
    parquet = pyarrow.parquet.ParquetFile(
        stream, buffer_size=MiB, pre_buffer=False, page_checksum_verification=True
    )

    def batches() -> Iterator[Any]:
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            fitting = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            size = max(1, min(_BATCH_ROWS, fitting))
            yield from parquet.iter_batches(size, [number], use_threads=False)

    return parquet.schema_arrow, batches()


def _column_values(column: Any) -> list[Any]:
    """Lists of narrow floats become arrays, since a plain list holds only 64-bit floats.

    Those in a struct do not, because an array would split the struct into several columns.
    """
    import pyarrow as pa

    is_list = hasattr(column.type, "value_field")
    if not is_list or _item_type(column.type) not in (pa.float16(), pa.float32()):
        return _values(column)
    return [
        _values(column.slice(at, 1))[0] if array is None else array
        for at, array in enumerate(_arrays(column))
    ]


def _values(column: Any) -> list[Any]:
    """Plain values. Times and decimals become text, which holds them exactly."""
    import pyarrow as pa

    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return [value and str(value) for value in column.to_pylist()]
        if kind.extension_name == "arrow.fixed_shape_tensor" and not column.null_count:
            return list(column.to_numpy_ndarray())
        return _values(column.storage)
    if pa.types.is_dictionary(kind):
        return _values(column.dictionary_decode())
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            raise ValueError(f"two fields of {kind} have the same name")
        rows = list(zip(*map(_values, column.flatten()), strict=True)) or [()] * len(column)
        pairs = zip(rows, column.is_valid().to_pylist(), strict=True)
        return [dict(zip(names, row, strict=True)) if valid else None for row, valid in pairs]
    if pa.types.is_map(kind):
        pair = pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
        maps = _values(column.cast(pa.list_(pair)))
        return [None if pairs is None else _mapping(pairs) for pairs in maps]
    if hasattr(kind, "value_field"):
        return _split(_values(column.flatten()), column)
    if pa.types.is_timestamp(kind):
        utc = column.cast(pa.timestamp(kind.unit)).cast(pa.string()).to_pylist()
        return [text and _trimmed(text).replace(" ", "T") + "Z" * bool(kind.tz) for text in utc]
    if pa.types.is_time(kind) or pa.types.is_date(kind):
        return [text and _trimmed(text) for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_duration(kind):
        scale = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[kind.unit]
        counts = column.cast(pa.int64()).to_pylist()
        return [None if ticks is None else ticks / scale for ticks in counts]
    if pa.types.is_decimal(kind):
        return [None if value is None else f"{value:f}" for value in column.to_pylist()]
    values: list[Any] = (column.cast(pa.float32()) if kind == pa.float16() else column).to_pylist()
    return values


def _split(items: Any, lists: Any) -> list[Any]:
    """The slice of `items` that belongs to each of `lists`, or None for a null one."""
    parts, start = [], 0
    for count in lists.value_lengths().to_pylist():
        parts.append(None if count is None else items[start : start + count])
        start += count or 0
    return parts


def _item_type(kind: Any) -> Any:
    """The type of the items of a list, however deeply it is nested."""
    return _item_type(kind.value_type) if hasattr(kind, "value_field") else kind


def _arrays(lists: Any) -> list[Any]:
    """An array for each list, or None for one that is ragged or has a null."""
    items = lists.flatten()
    if hasattr(items.type, "value_field"):
        dtype = f"float{_item_type(items.type).bit_width}"
        return [_stacked(rows, dtype) for rows in _split(_arrays(items), lists)]
    arrays = _split(items.to_numpy(zero_copy_only=False), lists)
    if not items.null_count:
        return arrays
    nulls = _split(items.is_null().to_numpy(zero_copy_only=False), lists)
    pairs = zip(arrays, nulls, strict=True)
    return [None if is_null is None or is_null.any() else array for array, is_null in pairs]


def _stacked(rows: list[Any] | None, dtype: Any) -> Any:
    if rows is None or any(row is None or row.shape != rows[0].shape for row in rows):
        return None
    return np.array(rows, dtype)


def _mapping(pairs: list[dict[str, Any]]) -> Any:
    """A dict, unless that would lose an entry or need keys other than text."""
    if all(isinstance(pair["key"], str) for pair in pairs):
        found = {pair["key"]: pair["value"] for pair in pairs}
        return found if len(found) == len(pairs) else pairs
    return pairs


def _trimmed(time: str) -> str:
    return time.rstrip("0").rstrip(".") if "." in time else time
