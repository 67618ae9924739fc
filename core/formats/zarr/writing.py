"""Encoding the chunks and shards of zarr, by walking its decoders backwards."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.decoders import Decoder, DenseDecoder, FilterDecoder
from arrayfs.core.formats.zarr.encoders import pipeline
from arrayfs.core.formats.zarr.sharding import ABSENT, ShardDecoder
from arrayfs.core.model.chunked import Cell
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType, little_endian
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import place
from arrayfs.core.runtime.buffers import Bytes, allocate, bytes_of
from arrayfs.core.stores.store import Fetched
from arrayfs.core.writing.storage import Storage

Encoder = Callable[[NDArray[Any]], Bytes]


class ZarrStorage(Storage):
    def __init__(self, array: ZarrArray) -> None:
        outer = array.metadata.decoder
        self._shard = _Shard(outer) if isinstance(outer, ShardDecoder) else None
        self._decoder = outer.inner if isinstance(outer, ShardDecoder) else outer
        self._encode = _encoder(self._decoder)
        self._key = array.metadata.key
        super().__init__(array, array.metadata.fill, self._decoder.shape, outer.shape)

    def name_of(self, cell: Cell) -> str:
        return self._key(tuple(i // n for i, n in zip(cell, self.counts, strict=True)))

    def decode(self, data: Bytes, cell: Cell) -> NDArray[Any]:
        return self._decoder.decode(data)

    def encode(self, chunk: NDArray[Any]) -> Bytes:
        return self._encode(chunk)

    def slot(self, cell: Cell) -> Hashable:
        return tuple(i % n for i, n in zip(cell, self.counts, strict=True)) if self._shard else ()

    def unpack(self, stored: Fetched) -> dict[Any, Bytes]:
        return self._shard.unpack(stored.data) if self._shard else super().unpack(stored)

    def pack(self, chunks: Mapping[Any, Bytes]) -> Sequence[Bytes]:
        return self._shard.pack(chunks) if self._shard else super().pack(chunks)


class _Shard:
    def __init__(self, decoder: ShardDecoder) -> None:
        self._decoder = decoder
        self._encode_index = _encoder(decoder.index)
        self._wrap = pipeline(decoder.pipeline.codecs, np.dtype(np.uint8))

    def unpack(self, data: Bytes) -> dict[Cell, Bytes]:
        decoder = self._decoder
        shard = memoryview(decoder.pipeline.decode(data))
        at = decoder.index_range(len(shard))
        index = decoder.decode_index(shard[at.start : at.stop])
        listed = np.argwhere(np.asarray((index != ABSENT).any(axis=-1))).tolist()
        parts = {cell: decoder.find(index, cell, len(shard)) for cell in map(tuple, listed)}
        return {cell: shard[part.start : part.stop] for cell, part in parts.items() if part}

    def pack(self, chunks: Mapping[Cell, Bytes]) -> Sequence[Bytes]:
        decoder = self._decoder
        index = np.full((*decoder.cells, 2), ABSENT, np.uint64)
        offset, body = decoder.index_size if decoder.index_at_start else 0, []
        for cell, data in sorted(chunks.items()):
            index[cell] = offset, len(data)
            offset += len(data)
            body.append(data)
        encoded = self._encode_index(index.transpose([*decoder.order, len(decoder.order)]))
        parts = [encoded, *body] if decoder.index_at_start else [*body, encoded]
        return parts if decoder.by_range else [self._wrap(b"".join(parts))]


def _encoder(decoder: Decoder) -> Encoder:
    if isinstance(decoder, DenseDecoder):
        encode = pipeline(decoder.pipeline.codecs, decoder.layout.dtype)
        return lambda chunk: encode(laid_out(chunk, decoder.layout))
    if isinstance(decoder, FilterDecoder):
        return _filter_encoder(decoder)
    assert isinstance(decoder, ShardDecoder)
    shard, inner, shape = _Shard(decoder), _encoder(decoder.inner), decoder.inner.shape

    def encode_shard(chunk: NDArray[Any]) -> Bytes:
        chunks = {}
        for cell in itertools.product(*map(range, decoder.cells)):
            box = tuple(range(i * n, (i + 1) * n) for i, n in zip(cell, shape, strict=True))
            chunks[cell] = inner(chunk[regions.as_index(box)])
        return b"".join(shard.pack(chunks))

    return encode_shard


def _filter_encoder(decoder: FilterDecoder) -> Encoder:
    outer, inner, shape = _encoder(decoder.outer), _encoder(decoder.inner), decoder.inner.shape
    (codec,) = decoder.outer.pipeline.codecs
    assert codec.encoded_dtype is not None
    dtype: DType = little_endian(codec.encoded_dtype)
    layout = Layout.dense(shape, dtype, decoder.order if shape == decoder.shape else [0])
    return lambda chunk: inner(layout.view(outer(chunk), regions.whole(shape)))


def laid_out(chunk: NDArray[Any], layout: Layout) -> Bytes:
    """The bytes of `chunk` in a dense `layout`. Its own, if it lies so already."""
    if chunk.dtype == layout.dtype and chunk.strides == layout.strides and chunk.flags.c_contiguous:
        return bytes_of(chunk)
    data = allocate(layout.size).data
    place(np.ndarray(layout.shape, layout.dtype, data, strides=layout.strides), chunk)
    return data
