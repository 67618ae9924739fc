"""Encoding the chunks and shards of zarr, by running its codecs backwards."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.codecs.chunks import ChunkCodec, DenseCodec, FilterCodec
from arrayfs.core.codecs.encoders import pipeline
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.sharding import ABSENT, ShardCodec
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType, little_endian
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import laid_out
from arrayfs.core.numeric.regions import Cell
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.backend import Fetched
from arrayfs.core.writing.storage import Storage

Encoder = Callable[[NDArray[Any]], Bytes]


class ZarrStorage(Storage):
    def __init__(self, array: ZarrArray) -> None:
        outer = array.metadata.codec
        self._shard = _Shard(outer) if isinstance(outer, ShardCodec) else None
        self._codec = outer.inner if isinstance(outer, ShardCodec) else outer
        self._encode = _encoder(self._codec)
        self._key = array.metadata.keys.key
        super().__init__(array, array.metadata.fill, self._codec.shape, outer.shape)

    def name_of(self, cell: Cell) -> str:
        return self._key(tuple(i // n for i, n in zip(cell, self.counts, strict=True)))

    def decode(self, data: Bytes, cell: Cell) -> NDArray[Any]:
        return self._codec.decode(data, self.chunk_shape)

    def encode(self, chunk: NDArray[Any]) -> Bytes:
        return self._encode(chunk)

    def slot(self, cell: Cell) -> Hashable:
        return tuple(i % n for i, n in zip(cell, self.counts, strict=True)) if self._shard else ()

    def unpack(self, stored: Fetched) -> dict[Any, Bytes]:
        return self._shard.unpack(stored.data) if self._shard else super().unpack(stored)

    def pack(self, chunks: Mapping[Any, Bytes]) -> Sequence[Bytes]:
        return self._shard.pack(chunks) if self._shard else super().pack(chunks)


class _Shard:
    def __init__(self, codec: ShardCodec) -> None:
        self._codec = codec
        self._encode_index = _encoder(codec.index)
        self._wrap = pipeline(codec.pipeline.codecs, np.dtype(np.uint8))

    def unpack(self, data: Bytes) -> dict[Cell, Bytes]:
        codec = self._codec
        shard = memoryview(codec.pipeline.decode(data))
        at = codec.index_range(len(shard))
        index = codec.decode_index(shard[at.start : at.stop])
        listed = np.argwhere(np.asarray((index != ABSENT).any(axis=-1))).tolist()
        parts = {cell: codec.find(index, cell, len(shard)) for cell in map(tuple, listed)}
        return {cell: shard[part.start : part.stop] for cell, part in parts.items() if part}

    def pack(self, chunks: Mapping[Cell, Bytes]) -> Sequence[Bytes]:
        codec = self._codec
        index = np.full((*codec.cells, 2), ABSENT, np.uint64)
        offset, body = codec.index_size if codec.index_at_start else 0, []
        for cell, data in sorted(chunks.items()):
            index[cell] = offset, len(data)
            offset += len(data)
            body.append(data)
        encoded = self._encode_index(index.transpose([*codec.order, len(codec.order)]))
        parts = [encoded, *body] if codec.index_at_start else [*body, encoded]
        return [self._wrap(b"".join(parts))] if codec.pipeline.codecs else parts


def _encoder(codec: ChunkCodec) -> Encoder:
    if isinstance(codec, DenseCodec):
        encode = pipeline(codec.pipeline.codecs, codec.layout.dtype)
        return lambda chunk: encode(laid_out(chunk, codec.layout))
    if isinstance(codec, FilterCodec):
        return _filter_encoder(codec)
    assert isinstance(codec, ShardCodec)
    shard, inner, shape = _Shard(codec), _encoder(codec.inner), codec.inner.shape

    def encode_shard(chunk: NDArray[Any]) -> Bytes:
        chunks = {}
        for cell in itertools.product(*map(range, codec.cells)):
            box = tuple(range(i * n, (i + 1) * n) for i, n in zip(cell, shape, strict=True))
            chunks[cell] = inner(chunk[regions.as_index(box)])
        return b"".join(shard.pack(chunks))

    return encode_shard


def _filter_encoder(codec: FilterCodec) -> Encoder:
    outer, inner, shape = _encoder(codec.outer), _encoder(codec.inner), codec.inner.shape
    encoded = codec.outer.pipeline.codecs[0].transform.encoded_dtype
    assert encoded is not None
    dtype: DType = little_endian(encoded)
    layout = Layout.dense(shape, dtype, codec.order if shape == codec.shape else [0])
    return lambda chunk: inner(layout.view(outer(chunk), regions.whole(shape)))
