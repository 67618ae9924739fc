"""`DatasetWriter`: Granular datasets, single or sharded, that can be resumed after a kill."""

import fcntl
import json
import operator
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgpack

from arrayfs.core import limits
from arrayfs.core.errors import BadRequest, Damaged, naming
from arrayfs.core.metadata import parse_json
from arrayfs.core.records.dataset import Column
from arrayfs.core.records.formats.granular import REFS, SHARD_NAME, SPEC, columns_of, parse_refs
from arrayfs.core.records.python.bag_writer import (
    BagWriter,
    StoredBag,
    sync_folder,
    write_atomically,
)
from arrayfs.core.records.python.encoders import encoder_for
from arrayfs.core.records.values import decode_msgpack
from arrayfs.core.stores.sources import local_path


class DatasetWriter:
    """Appends records to the dataset in `folder`, which is created or resumed.

    `spec` gives each column's type; `jpg[]` is a sequence. `encoders` are functions to bytes, by
    type name, which go before the built-in ones. After a kill, make the same writer again:
    `len(writer)` is the number of records that it has kept.

    With `shardlen`, a shard is closed at that many records. This writer then fills the shards
    `shardstart`, `shardstart + shardstep` and so on, so that several can share a dataset.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        spec: Mapping[str, str],
        encoders: Mapping[str, Callable[[Any], bytes]] | None = None,
        *,
        shardlen: int | None = None,
        shardstart: int = 0,
        shardstep: int = 1,
    ) -> None:
        if (path := local_path(os.fspath(folder))) is None:
            raise BadRequest(f"{folder}: a dataset can be written only to a local folder")
        if (
            (shardlen is not None and operator.index(shardlen) < 1)
            or shardstart < 0
            or shardstep < 1
        ):
            raise ValueError("shardlen and shardstep must be 1 or more, and shardstart 0 or more")
        self._folder = Path(path).absolute()
        self._spec = dict(sorted(spec.items()))
        self._columns = _checked_columns(self._spec)
        self._encoders = {
            key: (encoders or {}).get(column.type) or encoder_for(column.type)
            for key, column in self._columns.items()
        }
        self._shardlen, self._number, self._step = shardlen, shardstart, shardstep
        self._earlier = 0
        self._shard: _Shard | None = None
        self._closed = False
        if (shardlen, shardstart, shardstep) != (None, 0, 1):
            self._resume_shards()
        elif any(SHARD_NAME.fullmatch(path.name) for path in self._folder.glob("*/")):
            raise BadRequest(f"{self._folder}: it holds a sharded dataset, so give a shardlen")
        else:
            self._shard = _Shard(self._folder, self._spec, self._columns)

    @property
    def spec(self) -> dict[str, str]:
        return dict(self._spec)

    def __len__(self) -> int:
        """The records in this writer's shards, those of earlier runs included."""
        return self._earlier + (self._shard.length if self._shard else 0)

    def append(self, datapoint: Mapping[str, Any]) -> int:
        """Gives the record's number. Once this returns, the record outlives a kill."""
        if self._closed:
            raise ValueError("the writer is closed")
        if datapoint.keys() != self._spec.keys():
            missing, extra = self._spec.keys() - datapoint, datapoint.keys() - self._spec
            raise ValueError(
                f"a record must have the keys of the spec; missing: {sorted(missing)}, "
                f"unknown: {sorted(extra, key=str)}"
            )
        encoded = {key: self._encode(key, datapoint[key]) for key in self._spec}
        try:
            self._shard = self._shard or _Shard(self._shard_folder(), self._spec, self._columns)
            self._shard.append(encoded)
            self._leave_full_shard()
        except BaseException:
            self._closed = True  # Columns may be uneven now, which only resuming mends.
            if self._shard:
                self._shard.release()
            raise
        return len(self) - 1

    def flush(self) -> None:
        """Waits until all records are on the disk, so that they outlive a loss of power too."""
        if self._shard and not self._closed:
            self._shard.sync()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._shard:
                self._shard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, key: str, value: Any) -> list[bytes]:
        try:
            if not self._columns[key].sequence:
                value = [value]
            elif isinstance(value, str | bytes):
                raise TypeError(f"a list of items is needed, not {type(value).__name__}")
            items = list(map(self._encoders[key], value))
            for item in items:
                if not isinstance(item, bytes):
                    raise TypeError(f"its encoder gave {type(item).__name__}, not bytes")
        except Exception as error:
            error.add_note(
                f"while encoding {key!r}, of type {self._spec[key]}, in record {len(self)}"
            )
            raise
        return items

    def _shard_folder(self) -> Path:
        return self._folder / f"{self._number:06}"

    def _resume_shards(self) -> None:
        if (self._folder / SPEC).exists():
            raise BadRequest(f"{self._folder}: it holds a dataset that is not sharded")
        # Shard 0 is made even for no records, or the folder would be no dataset.
        while self._shard_folder().exists() or not self._number:
            self._shard = _Shard(self._shard_folder(), self._spec, self._columns, lazily=True)
            is_last = not (self._folder / f"{self._number + self._step:06}").exists()
            if is_last and not self._is_full(self._shard):
                self._shard.begin()
                return
            self._leave_shard(self._shard)

    def _is_full(self, shard: "_Shard") -> bool:
        return self._shardlen is not None and shard.length >= self._shardlen

    def _leave_full_shard(self) -> None:
        if self._shard and self._is_full(self._shard):
            self._leave_shard(self._shard)

    def _leave_shard(self, shard: "_Shard") -> None:
        shard.close()
        self._earlier += shard.length
        self._shard, self._number = None, self._number + self._step


def _checked_columns(spec: Mapping[str, str]) -> dict[str, Column]:
    try:
        columns = columns_of(spec, has_refs=True)
    except Damaged as error:
        raise ValueError(f"bad spec: {error}") from None
    if not columns:
        raise ValueError("bad spec: it has no columns")
    for key, column in columns.items():
        too_long = len(f".{key}.idx.tmp".encode()) > limits.NAME_BYTES
        if too_long or not all(part.strip(".") for part in key.split("/")):
            raise ValueError(f"bad spec: the key {key!r} cannot be the name of a file")
        if not column.type or column.type.endswith("[]"):
            raise ValueError(f"bad spec: {key!r} cannot be of type {spec[key]!r}")
    if REFS in columns and any(column.sequence for column in columns.values()):
        raise ValueError(f"bad spec: beside sequences, no column can be called {REFS!r}")
    return columns


class _Shard:
    """One dataset folder, locked against other writers.

    With sequences it has the layout of Granular 0.21, the last that knew them.
    """

    def __init__(
        self,
        folder: Path,
        spec: Mapping[str, str],
        columns: Mapping[str, Column],
        *,
        lazily: bool = False,
    ) -> None:
        """`lazily` leaves its files untouched until `begin`."""
        self._folder = folder
        self._columns = columns
        self._has_refs = any(column.sequence for column in columns.values()) or (
            REFS not in spec and (folder / f"{REFS}.bag").exists()
        )
        self._bags: dict[str, BagWriter] = {}
        self._held = ExitStack()
        try:
            self._lock()
            self._write_spec(spec)
            keys = [*columns, REFS] if self._has_refs else list(columns)
            self._stored = {key: StoredBag(folder, key, self._has_refs) for key in keys}
            self._counts = self._complete_counts()
            self.length = self._counts[keys[-1]]
            if not lazily:
                self.begin()
        except BaseException:
            self.release()
            raise

    def _lock(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        self._held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadRequest(f"{self._folder}: another writer has it open") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _write_spec(self, spec: Mapping[str, str]) -> None:
        path = self._folder / SPEC
        if path.exists():
            with naming(str(path)):
                found = parse_json(path.read_bytes())
            if list(found.items()) != list(spec.items()):
                raise BadRequest(f"{path}: the dataset has the spec {found}, not {dict(spec)}")
        elif any(self._folder.glob("*.bag")):
            raise Damaged(f"{path}: it is missing, although there are bags")
        else:
            write_atomically(path, json.dumps(spec).encode())

    def _complete_counts(self) -> dict[str, int]:
        """How many records of each bag belong to complete datapoints."""
        stored = self._stored
        if any(bag.length for bag in stored.values()):
            # A kill cannot cause this, and going by the shortest column would erase the others.
            for bag in stored.values():
                if not bag.exists or not (self._has_refs or bag.index.exists()):
                    raise Damaged(f"{bag.index if bag.exists else bag.data}: it is missing")
        counts = dict.fromkeys(stored, min(bag.length for bag in stored.values()))
        if self._has_refs:
            counts = self._referenced_counts()
        for key, bag in stored.items():
            bag.check(counts[key])
            if bag.lists_starts and key in self._columns and self._columns[key].type == "int":
                raise BadRequest(f"{bag.data}: its integers are of Granular 0.19 or earlier")
        return counts

    def _referenced_counts(self) -> dict[str, int]:
        refs = self._stored[REFS]
        if not refs.length and not refs.index.exists():
            for bag in self._stored.values():
                if bag.is_sealed and bag.length:
                    raise Damaged(f"{refs.data}: it is empty, although {bag.data} is not")
        counts = {REFS: refs.length}
        unknown = {key for key in self._columns if self._stored[key].length}
        for number in reversed(range(refs.length)):
            with naming(f"{refs.data}: record {number}"):
                found = parse_refs(decode_msgpack(refs.record(number)), self._columns)
            for key, ref in found.items():
                if ref != range(0):
                    counts.setdefault(key, ref.stop if isinstance(ref, range) else ref + 1)
            if unknown <= counts.keys():
                break
        return dict.fromkeys(self._columns, 0) | counts

    def begin(self) -> None:
        for key, stored in self._stored.items():
            self._bags[key] = BagWriter(stored, self._counts[key])
            self._held.callback(self._bags[key].close)

    def append(self, encoded: Mapping[str, list[bytes]]) -> None:
        refs: list[int | list[int]] = []
        for key, items in encoded.items():
            bag = self._bags[key]
            if self._columns[key].sequence:
                refs.append([bag.length, len(items)] if items else [])
            else:
                refs.append(bag.length)
            bag.extend(items)
        if self._has_refs:
            self._bags[REFS].extend([msgpack.packb(refs)])
        self.length += 1

    def sync(self) -> None:
        for bag in self._bags.values():
            bag.sync()
        sync_folder(self._folder)

    def close(self) -> None:
        with self._held:
            if not self._bags and self._is_unfinished():
                self.begin()
            if self._bags:
                for bag in self._bags.values():
                    (bag.seal if self._has_refs else bag.sync)()
                sync_folder(self._folder)

    def _is_unfinished(self) -> bool:
        return any(
            bag.index.exists() if self._has_refs else bag.length != self.length
            for bag in self._stored.values()
        )

    def release(self) -> None:
        self._held.close()
