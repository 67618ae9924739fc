"""Zarr v2 metadata: `.zarray`."""

from collections.abc import Mapping
from typing import Any

from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.codecs.chunks import DenseCodec
from arrayfs.core.codecs.dtype_specs import parse_dtype
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.codecs.specs import make_codec
from arrayfs.core.formats.zarr.array import ZarrMetadata
from arrayfs.core.formats.zarr.datatypes import fill_value
from arrayfs.core.io.plan import KeyPattern
from arrayfs.core.model.axes import per_axis
from arrayfs.core.numeric.layout import Layout


def parse_array(document: Mapping[str, Any], attributes: Mapping[str, Any]) -> ZarrMetadata:
    """Unknown keys are ignored, as the specification asks."""
    if document.get("zarr_format") != 2:
        raise Damaged(f"zarr_format is {brief(document.get('zarr_format'))}, not 2")
    shape = expect_shape(document.get("shape"), "shape")
    chunks = expect_shape(document.get("chunks"), "chunks", rank=len(shape))
    if any(size and not chunk for size, chunk in zip(shape, chunks, strict=True)):
        raise Damaged(f"chunks {list(chunks)} holds a 0")
    dtype = parse_dtype(document.get("dtype"))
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
    codecs = []
    for spec in specs:
        settings = {"elementsize": 4, **expect(spec, dict, "a codec")}  # numcodecs' default.
        codecs.append(make_codec(expect(settings.get("id"), str, "a codec's id"), settings, dtype))
    axes = range(len(shape))
    layout = Layout.dense([max(1, n) for n in chunks], dtype, axes if order == "C" else axes[::-1])
    fill = fill_value(document.get("fill_value"), dtype)
    # In this version xarray keeps its _FillValue as the fill value.
    masks = "_ARRAY_DIMENSIONS" in attributes and document.get("fill_value") is not None
    # The levels of OME images have that attribute too, but nested keys, and 0 as their background.
    masks = masks and not (separator == "/" and not any(fill.tobytes()))
    return ZarrMetadata(
        format="zarr2",
        shape=shape,
        fill=fill,
        codec=DenseCodec.of(layout, codecs),
        keys=KeyPattern(separator),
        labels=_labels(document, attributes, len(shape)),
        attributes=attributes,
        missing=fill.item() if masks and dtype.kind in "iuf" else None,
    )


def _labels(document: Mapping[str, Any], attributes: Mapping[str, Any], rank: int) -> list[str]:
    """xarray's convention, or netCDF's. One that does not fit is no damage."""
    names = per_axis(attributes.get("_ARRAY_DIMENSIONS"), rank)
    for holder in document, attributes:
        netcdf = holder.get("_nczarr_array") or holder.get("_NCZARR_ARRAY")
        if isinstance(netcdf, dict) and not any(names):
            paths = per_axis(netcdf.get("dimension_references") or netcdf.get("dimrefs"), rank)
            names = [isinstance(path, str) and path.rpartition("/")[2] for path in paths]
    return [name if isinstance(name, str) else "" for name in names]
