"""Zarr v3 metadata: `zarr.json`, and its chain of codecs."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.codecs.chunks import ChunkCodec, DenseCodec, FilterCodec
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.codecs.specs import BYTESWAP, Codec, Pipeline, Settings, make_codec
from arrayfs.core.codecs.strings import STRING_CODECS, StringCodec
from arrayfs.core.formats.zarr import filters
from arrayfs.core.formats.zarr.array import UnevenGrid, ZarrMetadata
from arrayfs.core.formats.zarr.datatypes import fill_value, v3_dtype
from arrayfs.core.formats.zarr.sharding import ShardCodec
from arrayfs.core.io.plan import KeyPattern
from arrayfs.core.numeric.dtypes import DType, describe_dtype, is_ml, kind_of
from arrayfs.core.numeric.edges import Edges
from arrayfs.core.numeric.layout import Layout

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_GROUP_KEYS = {"zarr_format", "node_type", "attributes", "consolidated_metadata"}
_ARRAY_KEYS = {
    *_GROUP_KEYS,
    *("shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value", "codecs"),
    *("dimension_names", "storage_transformers"),
}
_UNPREFIXED = {"blosc", "crc32c", "gzip", "zstd", "bitround", "zlib", "bz2"}
_SERIALIZERS = {"bytes", "endian", "sharding_indexed", "numcodecs.pcodec", *STRING_CODECS}
_STRUCTURAL = {"transpose", *_SERIALIZERS, *filters.REGISTERED}


@dataclass(frozen=True)
class _Chunk:
    """A chunk on its way through the codecs. Its shape keeps the array's order of axes."""

    shape: tuple[int, ...]
    fill: NDArray[Any]
    order: tuple[int, ...]
    """The array's axis that is now first, second and so on."""
    nesting: int = 0
    knows_fill: bool = True

    @property
    def dtype(self) -> DType:
        return self.fill.dtype


def array_document(
    shape: Sequence[int],
    data_type: object,
    chunks: Sequence[int],
    fill: object,
    codecs: list[Any],
    separator: str = "/",
) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": separator}},
        "fill_value": fill,
        "codecs": codecs,
    }


def parse_group(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The group's attributes."""
    return _check_node(document, _GROUP_KEYS, "group")


def parse_array(document: Mapping[str, Any]) -> ZarrMetadata:
    attributes = _check_node(document, _ARRAY_KEYS, "array")
    for spec in expect(document.get("storage_transformers") or [], list, "storage_transformers"):
        if not _is_optional(spec):
            raise Damaged(f"the storage transformer {brief(spec)} is not one that arrayfs knows")
    shape = expect_shape(document.get("shape"), "shape")
    grid, settings = _extension(document.get("chunk_grid"), "chunk_grid")
    edges = _rectilinear(settings, shape) if grid == "rectilinear" else None
    if edges is not None:
        chunks = tuple(axis.largest for axis in edges)
    elif grid == "regular":
        chunks = expect_shape(settings.get("chunk_shape"), "chunk_shape", rank=len(shape))
    else:
        raise Damaged(f"the chunk grid {brief(grid)} is not one that arrayfs knows")
    if any(size and not chunk for size, chunk in zip(shape, chunks, strict=True)):
        raise Damaged(f"chunk_shape {list(chunks)} holds a 0")
    dtype = v3_dtype(document.get("data_type"))
    if "fill_value" not in document:
        raise Damaged("fill_value is missing")
    fill = fill_value(document["fill_value"], dtype)
    # Null is forbidden. GDAL writes it for integers and means 0, but JavaScript writes it for NaN.
    knows_fill = document["fill_value"] is not None or kind_of(dtype) not in "fc"

    @lru_cache(maxsize=256)
    def codec_for(sizes: tuple[int, ...]) -> ChunkCodec:
        chunk = _Chunk(sizes, fill, tuple(range(len(shape))), knows_fill=knows_fill)
        return _chain(document.get("codecs", []), chunk)

    codec = codec_for(tuple(max(1, size) for size in chunks))
    if isinstance(codec, ShardCodec) and edges:
        for axis, part in zip(edges, codec.inner.shape, strict=True):
            if any(size % part for size in axis.sizes):
                raise Damaged(f"the inner chunk size {part} does not divide that of every shard")
    if dtype.hasobject:
        _check_strings(codec)
    names = expect(document.get("dimension_names") or [None] * len(shape), list, "dimension_names")
    if len(names) != len(shape):
        raise Damaged(f"dimension_names has {len(names)} items for {len(shape)} axes")
    return ZarrMetadata(
        format="zarr3",
        shape=shape,
        fill=fill,
        codec=codec,
        keys=_key_encoding(document.get("chunk_key_encoding")),
        labels=[expect(name or "", str, "a dimension name") for name in names],
        attributes=attributes,
        knows_fill=knows_fill,
        uneven=UnevenGrid(edges, codec_for) if edges else None,
    )


def _rectilinear(settings: Settings, shape: Sequence[int]) -> list[Edges]:
    if settings.get("kind") != "inline":
        raise Damaged(f"the rectilinear kind {brief(settings.get('kind'))} is not inline")
    axes = expect(settings.get("chunk_shapes"), list, "chunk_shapes")
    if len(axes) != len(shape):
        raise Damaged(f"chunk_shapes has {len(axes)} axes where the array has {len(shape)}")
    return list(map(_edges, axes, shape))


def _edges(spec: object, length: int) -> Edges:
    """One size for the whole axis, or a list of sizes and of pairs of a size and a count."""
    if not isinstance(spec, list):
        (size,) = expect_shape([spec], "chunk_shapes", 1)
        spec = [[size, max(1, -(-length // size))]]
    pairs = (item if isinstance(item, list) else [item, 1] for item in spec)
    runs = (expect_shape(pair, "a run of chunk_shapes", 1, 2) for pair in pairs)
    edges = Edges(tuple((size, count) for size, count in runs))
    if edges.length < length:
        raise Damaged(f"chunk_shapes covers {edges.length} of an axis of {length}")
    return edges


def _check_strings(codec: ChunkCodec) -> None:
    while isinstance(codec, ShardCodec) and not codec.pipeline.codecs:
        codec = codec.inner
    if not isinstance(codec, StringCodec):
        raise Damaged("strings of variable length cannot be read from a shard with codecs after it")


def _check_node(document: Mapping[str, Any], known: Container[str], kind: str) -> Mapping[str, Any]:
    if document.get("zarr_format") != 3:
        raise Damaged(f"zarr_format is {brief(document.get('zarr_format'))}, not 3")
    if document.get("node_type") != kind:
        raise Damaged(f"node_type is {brief(document.get('node_type'))}, not array or group")
    for key, value in document.items():
        if key not in known and not _is_optional(value):
            raise Damaged(f"the key {brief(key)} is an extension that arrayfs does not know")
    return expect(document.get("attributes") or {}, dict, "attributes")


def _is_optional(spec: object) -> bool:
    return isinstance(spec, dict) and spec.get("must_understand") is False


def _extension(spec: object, what: str) -> tuple[str, Settings]:
    if isinstance(spec, str):
        return spec, {}
    fields = expect(spec, dict, what)
    name = expect(fields.get("name"), str, f"the name of {what}")
    return name, expect(fields.get("configuration") or {}, dict, f"the configuration of {what}")


def _key_encoding(spec: object) -> KeyPattern:
    name, settings = _extension(spec, "chunk_key_encoding")
    if name not in ("default", "v2"):
        raise Damaged(f"the chunk key encoding {brief(name)} is not one that arrayfs knows")
    separator = expect(settings.get("separator", "." if name == "v2" else "/"), str, "separator")
    if separator not in (".", "/"):
        raise Damaged(f'the separator must be "." or "/", not {brief(separator)}')
    return KeyPattern(separator, () if name == "v2" else ("c",))


def _chain(specs: object, chunk: _Chunk) -> ChunkCodec:
    listed = expect(specs, list, "codecs")
    if len(listed) > limits.CODECS:
        raise TooLarge(f"{len(listed)} codecs are over the limit of {limits.CODECS}")
    steps = []
    for spec in listed:
        name, settings = _extension(spec, "a codec")
        if name in _STRUCTURAL | _UNPREFIXED or name.startswith("numcodecs."):
            steps.append((name, settings))
        elif not _is_optional(spec):
            raise Damaged(f"the codec {brief(name)} is not one that arrayfs knows")
    return _codec(steps, chunk)


def _codec(steps: Sequence[tuple[str, Settings]], chunk: _Chunk) -> ChunkCodec:
    if not chunk.nesting and not any(name in _SERIALIZERS for name, _ in steps):
        # GDAL follows a draft, in which little-endian bytes went without saying.
        at = sum(name == "transpose" for name, _ in steps)
        steps = [*steps[:at], ("bytes", {"endian": "little"}), *steps[at:]]
    if not steps:
        raise Damaged("the codecs hold no step from array to bytes")
    (name, settings), rest = steps[0], steps[1:]
    if name == "transpose":
        order = _permutation(settings.get("order"), len(chunk.order))
        return _codec(rest, replace(chunk, order=tuple(chunk.order[axis] for axis in order)))
    if name == "sharding_indexed":
        return _shard(settings, _byte_codecs(rest, chunk), chunk)
    if name in STRING_CODECS and STRING_CODECS[name] is chunk.dtype:
        return StringCodec.of(chunk.shape, name, chunk.order, _byte_codecs(rest, chunk))
    if name in STRING_CODECS or chunk.dtype.hasobject:
        raise Damaged(f"the codec {name} cannot hold the data type {describe_dtype(chunk.dtype)}")
    if name == "numcodecs.pcodec":
        codecs = [make_codec("pcodec", settings, chunk.dtype), *_byte_codecs(rest, chunk)]
        return DenseCodec.of(Layout.dense(chunk.shape, chunk.dtype, chunk.order), codecs)
    if name in ("bytes", "endian"):
        return _dense(settings, _byte_codecs(rest, chunk), chunk)
    codec = filters.make_filter(name, settings, chunk.dtype)
    if codec.transform.encoded_dtype is None:
        raise Damaged(f"the codec {name} works on bytes, but comes before the array is bytes")
    encoded = replace(chunk, fill=filters.encoded_fill(codec, chunk.fill))
    if codec.name == "packbits":
        size = codec.transform.encoded_size(math.prod(chunk.shape))
        encoded = replace(encoded, shape=(size,), order=(0,))
    outer = DenseCodec.of(Layout.dense(chunk.shape, chunk.dtype, chunk.order), [codec])
    return FilterCodec(chunk.shape, outer, _codec(rest, encoded), chunk.order)


def _byte_codecs(steps: Sequence[tuple[str, Settings]], chunk: _Chunk) -> list[Codec]:
    codecs = []
    for name, settings in steps:
        codec = None
        if name not in _STRUCTURAL:
            codec = make_codec(name.removeprefix("numcodecs."), settings, chunk.dtype)
        if codec is None or codec.transform.encoded_dtype is not None:
            raise Damaged(f"the codec {name} works on an array, but comes after it is bytes")
        codecs.append(codec)
    return codecs


def _permutation(order: object, rank: int) -> Sequence[int]:
    if order in ("C", "F"):  # From drafts of the specification.
        return range(rank) if order == "C" else range(rank)[::-1]
    axes = expect_shape(order, "the transpose order", rank=rank)
    if sorted(axes) != list(range(rank)):
        raise Damaged(f"the transpose order {list(axes)} is no permutation")
    return axes


def _dense(settings: Settings, codecs: list[Codec], chunk: _Chunk) -> ChunkCodec:
    dtype, endian = chunk.dtype, settings.get("endian")
    # zarr-python leaves it out for structures, which it stores little-endian.
    if endian is None and (dtype.itemsize == 1 or dtype.kind in "SV") and dtype.name != "bfloat16":
        endian = "little"
    if endian not in ("little", "big"):
        raise Damaged(f"the bytes codec needs an endian of little or big, not {brief(endian)}")
    if endian == "big" and not is_ml(dtype):
        dtype = dtype.newbyteorder(">")
    elif endian == "big" and dtype.itemsize > 1:
        codecs = [Codec(BYTESWAP, {}, dtype), *codecs]
    return DenseCodec.of(Layout.dense(chunk.shape, dtype, chunk.order), codecs)


def _shard(settings: Settings, codecs: list[Codec], chunk: _Chunk) -> ChunkCodec:
    if chunk.nesting >= limits.SHARD_NESTING:
        raise TooLarge(f"shards nest deeper than the limit of {limits.SHARD_NESTING}")
    rank = len(chunk.shape)
    # A transpose before the shard has reordered the axes that its settings speak of.
    stated = expect_shape(settings.get("chunk_shape"), "the inner chunk_shape", 1, rank)
    outer = [chunk.shape[axis] for axis in chunk.order]
    if any(size % part for size, part in zip(outer, stated, strict=True)):
        raise Damaged(f"the inner chunk_shape {list(stated)} does not divide the shard's {outer}")
    inner_shape = tuple(stated[chunk.order.index(axis)] for axis in range(rank))
    inner_chunk = replace(chunk, shape=inner_shape, nesting=chunk.nesting + 1)
    inner = _chain(settings.get("codecs"), inner_chunk)
    index_shape = (*(size // part for size, part in zip(outer, stated, strict=True)), 2)
    index_chunk = _Chunk(
        index_shape, np.zeros((), np.uint64), tuple(range(rank + 1)), chunk.nesting + 1
    )
    index = _chain(settings.get("index_codecs"), index_chunk)
    if not index.fixed:
        raise Damaged("index_codecs must give the shard index a fixed size")
    if index.stored_size > limits.SHARD_INDEX_BYTES:
        raise TooLarge(
            f"a shard index of {limits.human_size(index.stored_size)} is over the limit of "
            f"{limits.human_size(limits.SHARD_INDEX_BYTES)}"
        )
    location = settings.get("index_location", "end")
    if location not in ("start", "end"):
        raise Damaged(f"index_location must be start or end, not {brief(location)}")
    # Writers may leave gaps between the inner chunks.
    most = math.prod(index_shape) * inner.stored_size + index.stored_size + limits.MiB
    pipeline = Pipeline(codecs, most, exact=False)
    return ShardCodec(
        chunk.shape,
        chunk.order,
        inner,
        index,
        location == "start",
        pipeline,
        chunk.dtype,
        chunk.fill.tobytes() if chunk.knows_fill and not chunk.dtype.hasobject else None,
    )
