"""Recognising a folder as an N5 dataset or group, and reading its `attributes.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from arrayfs.core.base.errors import CannotList, Damaged, brief, naming
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.formats.common.pyramids import open_multiscales, open_pyramid
from arrayfs.core.formats.n5.blocks import DECOMPRESSORS, N5Array
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.array import Array, Axis
from arrayfs.core.model.axes import annotate, per_axis, scaled, translated
from arrayfs.core.model.content import Content
from arrayfs.core.model.group import FolderGroup
from arrayfs.core.model.marker import Marker
from arrayfs.core.numeric.regions import Grid

_ATTRIBUTES = "attributes.json"
_DATASET_KEYS = {"dimensions", "blockSize", "dataType"}
_TYPES = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES |= {"float32", "float64"}


async def open_n5(folder: Folder) -> Content | None:
    attributes = await read_json(folder, _ATTRIBUTES) if await folder.has(_ATTRIBUTES) else None
    if attributes is None:
        return FolderGroup(folder, "n5", {}, open_n5) if await _is_bare_container(folder) else None
    if _is_dataset(attributes):
        return _stored_dataset(folder, attributes)
    group = FolderGroup(folder, "n5", attributes, open_n5)
    factors = attributes.get("scales") or attributes.get("downsamplingFactors")
    if not (isinstance(factors, list) and factors and all(isinstance(f, list) for f in factors)):
        return await open_multiscales(group, _open_dataset, reverse=True)

    def annotate_level(number: int, axes: Sequence[Axis]) -> Sequence[Axis]:
        return _annotate(axes, {**attributes, "downsamplingFactors": factors[number]})

    keys = [f"s{number}" for number in range(len(factors))]
    return await open_pyramid(group, keys, _open_dataset, annotate_level)


async def _is_bare_container(folder: Folder) -> bool:
    """A group needs no attributes, so only its name can show a container that has none."""
    try:
        return folder.locate().endswith(".n5") and await folder.exists()
    except CannotList:
        return False


async def _open_dataset(folder: Folder) -> Array | None:
    attributes = await read_json(folder, _ATTRIBUTES)
    return _stored_dataset(folder, attributes) if attributes and _is_dataset(attributes) else None


def _stored_dataset(folder: Folder, attributes: dict[str, Any]) -> N5Array:
    array = n5_dataset(folder, attributes)
    array.depend_on(Marker(folder, _ATTRIBUTES, attributes))
    return array


def _is_dataset(attributes: Mapping[str, Any]) -> bool:
    """Groups often repeat one of these keys. With two, the third is missing."""
    return len(_DATASET_KEYS & attributes.keys()) >= 2


def n5_dataset(folder: Folder, attributes: Mapping[str, Any]) -> N5Array:
    with naming(folder.locate(_ATTRIBUTES)):
        shape = expect_shape(attributes.get("dimensions"), "dimensions")
        block = expect_shape(attributes.get("blockSize"), "blockSize", least=1, rank=len(shape))
        name = expect(attributes.get("dataType"), str, "dataType")
        if name.lower() not in _TYPES:
            raise Damaged(f"the dataType {brief(name)} is no type of number that N5 has")
        if attributes.get("isLabelMultiset"):
            raise Damaged("it holds Paintera label multisets, which are no array")
        settings = _compression(attributes)
    axes = [Axis(size, Grid(extent)) for size, extent in zip(shape, block, strict=True)]
    structural = {*_DATASET_KEYS, "compression", "compressionType"}
    own = {key: value for key, value in attributes.items() if key not in structural}
    return N5Array(folder, _annotate(axes, attributes), np.dtype(name.lower()), own, settings)


def _compression(attributes: Mapping[str, Any]) -> dict[str, Any]:
    if "compression" in attributes or "compressionType" not in attributes:
        settings = expect(attributes.get("compression"), dict, "compression")
    else:
        settings = {"type": attributes["compressionType"]}  # Before version 2.
    name = expect(settings.get("type"), str, "the type of compression")
    if name not in DECOMPRESSORS:
        raise Damaged(f"the compression {brief(name)} is not one that arrayfs knows")
    return settings | {"type": "zlib" if name == "gzip" and settings.get("useZlib") else name}


def _annotate(axes: Sequence[Axis], attributes: Mapping[str, Any]) -> Sequence[Axis]:
    """N5 itself has no units. Of three conventions, each overrides the one before."""
    rank, factors = len(axes), attributes.get("downsamplingFactors")
    pixel = attributes.get("pixelResolution")  # N5 Viewer
    pixel = pixel if isinstance(pixel, dict) else {"dimensions": pixel}
    spacings = scaled(pixel.get("dimensions"), factors, rank)
    axes = annotate(axes, None, spacings, [pixel.get("unit")] * rank)

    units = per_axis(attributes.get("units"), rank)  # Neuroglancer and TensorStore
    ones = [int(bool(unit) and not axis.spacing) for unit, axis in zip(units, axes, strict=True)]
    spacings = scaled(attributes.get("resolution", ones), factors, rank)
    axes = annotate(axes, attributes.get("axes"), spacings, units)

    transform = attributes.get("transform")  # OpenOrganelle
    if not isinstance(transform, dict):
        return axes
    order = slice(None, None, 1 if transform.get("ordering") == "F" else -1)
    axes = annotate(axes[order], *map(transform.get, ("axes", "scale", "units")))
    return translated(axes, transform.get("translate"))[order]
