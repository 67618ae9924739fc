"""Appending to one Granular dataset, or shard of one, in a local folder."""

import fcntl
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgpack

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, naming
from arrayfs.core.codecs.metadata import parse_json
from arrayfs.core.formats.bag.writing import BagWriter, StoredBag, sync_folder, write_atomically
from arrayfs.core.formats.granular.dataset import REFS, SHARD_NAME, SPEC, columns_of, parse_refs
from arrayfs.core.model.records.dataset import Column
from arrayfs.core.model.records.values import decode_msgpack


def checked_columns(spec: Mapping[str, str]) -> dict[str, Column]:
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


def shard_name(number: int) -> str:
    return f"{number:06}"


def check_spec(name: str, found: Mapping[str, Any], spec: Mapping[str, str]) -> None:
    if dict(found) != dict(spec):
        raise BadRequest(f"{name}: the dataset has the spec {found}, not {dict(spec)}")


class Shard:
    """One dataset folder, locked against other writers.

    With sequences it has the layout of Granular 0.21, the last that knew them.
    """

    def __init__(self, folder: Path, spec: Mapping[str, str], *, lazily: bool = False) -> None:
        """`lazily` leaves its files untouched until `begin`."""
        self._folder = folder
        self._columns = columns = columns_of(spec, has_refs=True)
        self._has_refs = any(column.sequence for column in columns.values()) or (
            REFS not in spec and (folder / f"{REFS}.bag").exists()
        )
        self._bags: dict[str, BagWriter] = {}
        self._cleanup = ExitStack()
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
        self._cleanup.callback(os.close, descriptor)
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
                check_spec(str(path), parse_json(path.read_bytes()), spec)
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
            self._cleanup.callback(self._bags[key].close)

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
        with self._cleanup:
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
        self._cleanup.close()


class LocalShards:
    """The folder of a dataset. A shard is named by its subfolder, or by "" if there are none."""

    def __init__(self, path: str, spec: Mapping[str, str]) -> None:
        self._folder = Path(path).absolute()
        self._spec = spec
        self.name = str(self._folder)

    def has_spec(self) -> bool:
        return (self._folder / SPEC).exists()

    def has_shards(self) -> bool:
        return any(SHARD_NAME.fullmatch(path.name) for path in self._folder.glob("*/"))

    def has_shard(self, name: str) -> bool:
        return (self._folder / name).exists()

    def open(self, name: str, *, lazily: bool = False) -> Shard:
        return Shard(self._folder / name, self._spec, lazily=lazily)
