"""The metadata of a new array in each format, and the array that such metadata describes."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.formats.n5.container import n5_dataset
from arrayfs.core.formats.precomputed.sharded import Sharding
from arrayfs.core.formats.precomputed.volume import open_scale
from arrayfs.core.formats.zarr import v2, v3
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.encoding import v3_data_type
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Axis
from arrayfs.core.model.axes import with_quantities
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.numeric.dtypes import DType, is_ml, kind_of
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.writing.spec import ArraySpec, Compression

Documents: TypeAlias = dict[str, dict[str, Any]]
"""By name, in the order in which they are stored. The last one makes the array appear."""

MARKERS = {"zarr3": "zarr.json", "zarr2": ".zarray", "n5": "attributes.json", "precomputed": "info"}
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
_FLOAT_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_PRECOMPUTED_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32")
NANOMETRES = {"": 1, "nm": 1, "um": 1e3, "µm": 1e3, "μm": 1e3, "mm": 1e6, "m": 1e9}
NANOMETRES |= {"nanometer": 1, "micrometer": 1e3, "millimeter": 1e6, "meter": 1e9}
_MINISHARD_BITS = 6  # Chunks that share an index, which a reader fetches whole.


def documents_for(spec: ArraySpec) -> Documents:
    """`spec` is completed."""
    if spec.shards and spec.format not in ("zarr3", "precomputed"):
        raise BadRequest(f"{spec.format} has no shards; zarr3 and precomputed do")
    if spec.format != "precomputed":
        if spec.compression().name == "compressed_segmentation":
            raise BadRequest("only precomputed has the codec compressed_segmentation")
        if any(spec.origin):
            raise BadRequest("only precomputed has an origin")
    if spec.format in ("n5", "precomputed") and any(spec.fill().tobytes()):
        raise BadRequest(f"the fill_value of {spec.format} is always 0")
    return _WRITERS[spec.format](spec)


def array_of(folder: Folder, format: str, documents: Documents, scale: int = -1) -> ChunkedArray:
    main = documents[MARKERS[format]]
    if format == "zarr3":
        return ZarrArray(folder, v3.parse_array(main))
    if format == "zarr2":
        return ZarrArray(folder, v2.parse_array(main, documents.get(".zattrs", {})))
    if format == "n5":
        return n5_dataset(folder, main)
    return open_scale(folder, main, main["scales"][scale])


def _zarr3(spec: ArraySpec) -> Documents:
    name, level, cname = spec.compression()
    settings: dict[str, Any] = {"level": level} | ({"checksum": False} if name == "zstd" else {})
    if name == "blosc":
        settings = {"cname": cname, "clevel": level, "shuffle": "shuffle", "blocksize": 0}
        settings["typesize"] = spec.dtype.itemsize if spec.dtype.itemsize < 256 else 1
    codecs: list[Any] = [_LITTLE, {"name": name, "configuration": settings}][: 1 + (name != "none")]
    if spec.shards:
        sharding = {"chunk_shape": spec.chunks, "codecs": codecs, "index_location": "end"}
        sharding["index_codecs"] = [_LITTLE, {"name": "crc32c"}]
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    grid = {"chunk_shape": spec.shards or spec.chunks}
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": spec.shape,
        "data_type": v3_data_type(spec.dtype),
        "chunk_grid": {"name": "regular", "configuration": grid},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _fill_value(spec.fill()),
        "codecs": codecs,
        "attributes": _with_units(spec),
    }
    if any(spec.labels):
        document["dimension_names"] = [label or None for label in spec.labels]
    return {"zarr.json": document}


def _zarr2(spec: ArraySpec) -> Documents:
    name, level, cname = spec.compression()
    compressor = {"id": name} | (_blosc(spec.compression()) if cname else {"level": level})
    document = {
        "zarr_format": 2,
        "shape": spec.shape,
        "chunks": spec.chunks,
        "dtype": _v2_dtype(spec.dtype),
        "compressor": None if name == "none" else compressor,
        "filters": None,
        "fill_value": _fill_value(spec.fill()),
        "order": "C",
        "dimension_separator": ".",
    }
    attributes = _with_units(spec)
    if any(spec.labels):
        attributes["_ARRAY_DIMENSIONS"] = spec.labels
    return ({".zattrs": attributes} if attributes else {}) | {".zarray": document}


def _n5(spec: ArraySpec) -> Documents:
    name, level, cname = spec.compression()
    settings = _blosc(spec.compression()) if cname else {"level": level}
    document = {
        **spec.attributes,
        "n5": "4.0.0",
        "dimensions": spec.shape,
        "blockSize": spec.chunks,
        "dataType": spec.dtype.name,
        "compression": {"type": "raw"} if name == "none" else {"type": name, **settings},
    }
    if any(spec.labels):
        document["axes"] = spec.labels
    if any(spec.units):
        document["units"] = [axis.unit for axis in _measured(spec)]
        document["resolution"] = [axis.spacing or 1 for axis in _measured(spec)]
    return {"attributes.json": document}


def _precomputed(spec: ArraySpec) -> Documents:
    name = spec.compression().name
    if len(spec.shape) != 4 or spec.chunks[3] != spec.shape[3]:
        raise BadRequest("precomputed has the axes x, y, z and channel, with all channels a chunk")
    if any(spec.labels) and tuple(spec.labels) != ("x", "y", "z", "channel"):
        raise BadRequest(f"precomputed has the labels x, y, z and channel, not {spec.labels}")
    if spec.dtype.name not in _PRECOMPUTED_TYPES:
        raise BadRequest(f"precomputed holds {', '.join(_PRECOMPUTED_TYPES)}, not {spec.dtype}")
    if name not in ("none", "compressed_segmentation") and not (name == "gzip" and spec.shards):
        raise BadRequest(
            f"precomputed has the codecs none and compressed_segmentation, and with shards gzip; "
            f"not {name}"
        )
    if any(spec.origin[3:]):
        raise BadRequest("the channels of precomputed start at 0")
    resolution = [_nanometres(axis) for axis in _measured(spec)[:3]]
    is_labels = name == "compressed_segmentation"
    scale: dict[str, Any] = {
        "key": "_".join(f"{spacing:.15g}" for spacing in resolution),
        "size": spec.shape[:3],
        "voxel_offset": spec.origin[:3] or [0, 0, 0],
        "resolution": resolution,
        "chunk_sizes": [spec.chunks[:3]],
        "encoding": name if is_labels else "raw",
    }
    if is_labels:
        scale["compressed_segmentation_block_size"] = [8, 8, 8]
    if spec.shards:
        scale["sharding"] = _sharding(spec) | {"data_encoding": "raw" if name == "none" else "gzip"}
    info = {
        "type": "segmentation" if is_labels and spec.shape[3] == 1 else "image",
        **spec.attributes,
        "@type": "neuroglancer_multiscale_volume",
        "data_type": spec.dtype.name,
        "num_channels": spec.shape[3],
        "scales": [scale],
    }
    return {"info": info}


def _sharding(spec: ArraySpec) -> dict[str, Any]:
    grid = [-(-size // chunk) for size, chunk in zip(spec.shape[:3], spec.chunks, strict=False)]
    widths = [max(0, count - 1).bit_length() for count in grid]
    wanted = [
        min(shard // chunk, 1 << width)
        for shard, chunk, width in zip(spec.shards, spec.chunks, widths, strict=False)
    ]
    within = sum((count - 1).bit_length() for count in wanted)
    settings = {
        "@type": "neuroglancer_uint64_sharded_v1",
        "hash": "identity",
        "preshift_bits": min(within, _MINISHARD_BITS),
        "minishard_bits": max(0, within - _MINISHARD_BITS),
        "shard_bits": sum(widths) - within,
        "minishard_index_encoding": "gzip",
    }
    box = Sharding(settings, grid).box() or ()
    if any(min(a, n) != min(b, n) for a, b, n in zip(box, wanted, grid, strict=True)):
        nearest = tuple(map(math.prod, zip((*box, 1), spec.chunks, strict=True)))
        raise BadRequest(
            f"a shard of precomputed doubles a chunk along x, y and z in turn, so shards cannot be "
            f"{spec.shards}; try {nearest}"
        )
    return settings


def _blosc(compression: Compression) -> dict[str, Any]:
    return {"cname": compression.cname, "clevel": compression.level, "shuffle": 1, "blocksize": 0}


def _with_units(spec: ArraySpec) -> dict[str, Any]:
    return {**spec.attributes, **({"dimension_units": spec.units} if any(spec.units) else {})}


def _measured(spec: ArraySpec) -> list[Axis]:
    return with_quantities([Axis(size, Grid(1)) for size in spec.shape], list(spec.units))


def _nanometres(axis: Axis) -> float:
    if axis.unit not in NANOMETRES:
        raise BadRequest(f"precomputed measures in nm, um, mm or m, not in {axis.unit!r}")
    return float(f"{(axis.spacing or 1) * NANOMETRES[axis.unit]:.15g}")


def _v2_dtype(dtype: DType) -> Any:
    if dtype.names:
        fields = [(name, dtype[name]) for name in dtype.names]
        return [[name, _v2_dtype(f.base), *([f.shape] if f.shape else [])] for name, f in fields]
    return dtype.name if is_ml(dtype) else dtype.str


def _fill_value(fill: NDArray[Any]) -> Any:
    match kind_of(fill.dtype):
        case "f":
            return _FLOAT_WORDS.get(str(float(fill)), float(fill))
        case "c":
            return [_fill_value(fill.real), _fill_value(fill.imag)]
        case "i" | "u":
            return int(fill)
        case "M" | "m":
            return int(fill.view(np.int64))
        case "S":
            return base64.b64encode(fill.item()).decode()
        case "V":
            return base64.b64encode(fill.tobytes()).decode()
    return fill.item()


_WRITERS: Mapping[str, Callable[[ArraySpec], Documents]] = {
    "zarr3": _zarr3,
    "zarr2": _zarr2,
    "n5": _n5,
    "precomputed": _precomputed,
}
