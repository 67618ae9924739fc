"""`DatasetWriter`: Granular datasets, single or sharded, that can be resumed after a kill."""

import operator
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from arrayfs.core.api import blocking
from arrayfs.core.api.closing import Closing
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.formats.granular.remote import RemoteShard, RemoteShards
from arrayfs.core.formats.granular.writing import LocalShards, Shard, checked_columns, shard_name
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.model.records.values import encoder_for
from arrayfs.core.stores.sources import Access, local_path

_Shard = Shard | RemoteShard


class DatasetWriter(Closing):
    """Appends records to the dataset in `folder`, which is created or resumed.

    `spec` gives each column's type; `jpg[]` is a sequence. `encoders` are functions to bytes, by
    type name, which override the built-in ones. After a kill, make the same writer again:
    `len(writer)` is the number of records that it has kept.

    With `shardlen`, a shard is closed at that many records. This writer then fills the shards
    `shardstart`, `shardstart + shardstep` and so on, so that several can share a dataset.

    In a bucket, records are stored by `flush`, by `close` and when their shard is full.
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
        anonymous: bool = False,
        endpoint: str | None = None,
        credentials: str | None = None,
    ) -> None:
        is_too_short = shardlen is not None and operator.index(shardlen) < 1
        if is_too_short or shardstart < 0 or shardstep < 1:
            raise ValueError("shardlen and shardstep must be 1 or more, and shardstart 0 or more")
        self._spec = dict(sorted(spec.items()))
        self._columns = checked_columns(self._spec)
        self._encoders = {
            key: (encoders or {}).get(column.type) or encoder_for(column.type)
            for key, column in self._columns.items()
        }
        self._shardlen, self._number, self._step = shardlen, shardstart, shardstep
        self._earlier = 0
        self._shard: _Shard | None = None
        self._shards: LocalShards | RemoteShards
        if (path := local_path(source := os.fspath(folder))) is None:
            self._shards = _connect(source, Access(anonymous, endpoint, credentials), self._spec)
        else:
            self._shards = LocalShards(path, self._spec)
        self._closed = False
        if (shardlen, shardstart, shardstep) != (None, 0, 1):
            self._resume_shards()
        elif self._shards.has_shards():
            raise BadRequest(f"{self._shards.name}: it holds a sharded dataset, so give a shardlen")
        else:
            self._shard = self._shards.open("")

    @property
    def spec(self) -> dict[str, str]:
        return dict(self._spec)

    def __len__(self) -> int:
        """The records in this writer's shards, those of earlier runs included."""
        return self._earlier + (self._shard.length if self._shard else 0)

    def append(self, datapoint: Mapping[str, Any]) -> int:
        """Gives the record's number. In a local folder, the record then outlives a kill."""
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
            self._shard = self._shard or self._shards.open(shard_name(self._number))
            self._shard.append(encoded)
            if self._is_full(self._shard):
                self._leave_shard(self._shard)
        except BaseException:
            self._closed = True  # Columns may be uneven now, which only resuming mends.
            if self._shard:
                self._shard.release()
            raise
        return len(self) - 1

    def flush(self) -> None:
        """Waits until all records are on the disk or in the bucket, and so outlive anything."""
        if self._shard and not self._closed:
            self._shard.sync()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._shard:
                self._shard.close()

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

    def _resume_shards(self) -> None:
        if self._shards.has_spec():
            raise BadRequest(f"{self._shards.name}: it holds a dataset that is not sharded")
        # Shard 0 is made even for no records, or the folder would be no dataset.
        while self._shards.has_shard(shard_name(self._number)) or not self._number:
            self._shard = self._shards.open(shard_name(self._number), lazily=True)
            is_last = not self._shards.has_shard(shard_name(self._number + self._step))
            if is_last and not self._is_full(self._shard):
                self._shard.begin()
                return
            self._leave_shard(self._shard)

    def _is_full(self, shard: _Shard) -> bool:
        return self._shardlen is not None and shard.length >= self._shardlen

    def _leave_shard(self, shard: _Shard) -> None:
        shard.close()
        self._earlier += shard.length
        self._shard, self._number = None, self._number + self._step


def _connect(source: str, access: Access, spec: Mapping[str, str]) -> RemoteShards:
    runtime = blocking.runtime()

    async def open_folder() -> BucketFolder:
        bucket = runtime.bucket(source, access)
        bucket.store.backend.check_writable()
        return bucket.folder("", trio.current_time())

    def run(work: Callable[[], Awaitable[Any]]) -> Any:
        if blocking.runtime() is not runtime:
            raise BadRequest(f"{folder.locate()}: a writer cannot be used after a fork")
        return runtime.run(work)

    folder = runtime.run(open_folder)
    return RemoteShards(folder, spec, run)
