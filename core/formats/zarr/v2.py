"""Zarr v2 metadata: `.zarray`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.codecs.chunks import ChunkCodec, DenseCodec
from arrayfs.core.codecs.dtype_specs import parse_dtype
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.codecs.specs import Codec, make_codec
from arrayfs.core.codecs.strings import STRING_CODECS, StringCodec
from arrayfs.core.formats.zarr.array import ZarrMetadata
from arrayfs.core.formats.zarr.datatypes import fill_value
from arrayfs.core.io.plan import KeyPattern
from arrayfs.core.model.axes import per_axis
from arrayfs.core.model.cf import SCALING_KEYS
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.layout import Layout

_NUMBER = re.compile(r"-?[0-9]{1,18}")
# The order in which arrayfs writes them. Under xarray they are sorted, or begin with the shape.
_OUR_KEYS = ["zarr_format", "shape", "chunks", "dtype", "compressor", "filters", "fill_value"]
_OUR_KEYS += ["order", "dimension_separator"]


def parse_array(document: Mapping[str, Any], attributes: Mapping[str, Any]) -> ZarrMetadata:
    """Unknown keys are ignored, as the specification asks."""
    if document.get("zarr_format") != 2:
        raise Damaged(f"zarr_format is {brief(document.get('zarr_format'))}, not 2")
    shape = expect_shape(document.get("shape"), "shape")
    chunks = expect_shape(document.get("chunks"), "chunks", rank=len(shape))
    if any(size and not chunk for size, chunk in zip(shape, chunks, strict=True)):
        raise Damaged(f"chunks {list(chunks)} holds a 0")
    order = document.get("order")
    if order not in ("C", "F"):
        raise Damaged(f'order must be "C" or "F", not {brief(order)}')
    separator = document.get("dimension_separator") or "."
    if separator not in (".", "/"):
        raise Damaged(f'dimension_separator must be "." or "/", not {brief(separator)}')
    if "compressor" not in document:
        raise Damaged("compressor is missing")
    specs = list(expect(document.get("filters") or [], list, "filters"))
    if document["compressor"] is not None:
        specs.append(document["compressor"])
    steps = [expect(spec, dict, "a codec") for spec in specs]
    names = [expect(step.get("id"), str, "a codec's id") for step in steps]
    by_netcdf = _is_by_netcdf(document, attributes)
    chunks = tuple(max(1, n) for n in chunks)
    axes = range(len(shape))[:: 1 if order == "C" else -1]
    codec: ChunkCodec
    if document.get("dtype") in ("|O", "O") and names and names[0] in STRING_CODECS:
        dtype = STRING_CODECS[names[0]]
        codecs = _codecs(steps[1:], np.dtype(np.uint8), by_netcdf)
        codec = StringCodec.of(chunks, names[0], axes, codecs)
    else:
        dtype = parse_dtype(document.get("dtype"))
        codec = DenseCodec.of(Layout.dense(chunks, dtype, axes), _codecs(steps, dtype, by_netcdf))
    fill = fill_value(document.get("fill_value"), dtype)
    return ZarrMetadata(
        format="zarr2",
        shape=shape,
        fill=fill,
        codec=codec,
        keys=KeyPattern(separator),
        labels=_labels(document, attributes, len(shape)),
        attributes=attributes,
        missing=fill.item() if _marks_gaps(document, attributes, fill) else None,
        states_keys=len(shape) < 2 or bool(document.get("dimension_separator")),
    )


def _marks_gaps(
    document: Mapping[str, Any], attributes: Mapping[str, Any], fill: NDArray[Any]
) -> bool:
    """xarray keeps its _FillValue as the fill value, but for other writers 0 is just a default."""
    is_labelled = "_ARRAY_DIMENSIONS" in attributes
    if not is_labelled or document.get("fill_value") is None or fill.dtype.kind not in "iuf":
        return False
    if any(fill.tobytes()) or any(key in attributes for key in SCALING_KEYS):
        return True
    # The levels of OME images have nested keys, and 0 as their background.
    return document.get("dimension_separator") != "/" and list(document) != _OUR_KEYS


def _codecs(steps: Sequence[Mapping[str, Any]], dtype: DType, by_netcdf: bool) -> list[Codec]:
    codecs: list[Codec] = []
    for step in steps:
        # netcdf-c has written numbers as text.
        settings = {
            key: int(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value
            for key, value in step.items()
        }
        if step["id"] == "shuffle":
            settings["elementsize"] = _shuffle_width(settings, dtype, by_netcdf)
        codecs.append(make_codec(step["id"], settings, dtype))
        if (encoded := codecs[-1].transform.encoded_dtype) is not None:
            dtype = encoded
    return codecs


def _shuffle_width(settings: Mapping[str, Any], dtype: DType, by_netcdf: bool) -> object:
    if by_netcdf:
        return settings.get("elementsize") or dtype.itemsize
    width = settings.get("elementsize", 4)  # numcodecs' default.
    if width == 0 and dtype.itemsize > 1:
        raise Damaged(
            "a shuffle with an elementsize of 0 means the size of the type to netcdf-c and no "
            f"shuffle to numcodecs, and nothing tells which wrote this; set {dtype.itemsize} or 1"
        )
    return width


def _is_by_netcdf(document: Mapping[str, Any], attributes: Mapping[str, Any]) -> bool:
    """In its pure zarr mode, netcdf-c leaves no mark but the order of the keys."""
    marked = any(key.lower().startswith("_nczarr") for key in (*document, *attributes))
    return marked or list(document)[:4] == ["zarr_format", "shape", "dtype", "chunks"]


def _labels(document: Mapping[str, Any], attributes: Mapping[str, Any], rank: int) -> list[str]:
    """xarray's convention, or netCDF's. One that does not fit is no damage."""
    names = per_axis(attributes.get("_ARRAY_DIMENSIONS"), rank)
    for holder in document, attributes:
        netcdf = holder.get("_nczarr_array") or holder.get("_NCZARR_ARRAY")
        if isinstance(netcdf, dict) and not any(names):
            paths = per_axis(netcdf.get("dimension_references") or netcdf.get("dimrefs"), rank)
            names = [isinstance(path, str) and path.rpartition("/")[2] for path in paths]
    return [name if isinstance(name, str) else "" for name in names]
