"""Recognising a folder as a precomputed volume, and reading its `info`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.formats.precomputed.chunks import Scale, scale_codec
from arrayfs.core.formats.precomputed.sharded import ShardedScale
from arrayfs.core.formats.precomputed.unsharded import UnshardedScale
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.array import Array, Axis
from arrayfs.core.model.axes import annotate, per_axis
from arrayfs.core.model.content import Content
from arrayfs.core.model.marker import Marker
from arrayfs.core.model.multiscale import Pyramid
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Grid

_INFO = "info"
_VOLUME = "neuroglancer_multiscale_volume"
_SIGNATURE = re.compile(rb'"(scales|num_channels|data_type|%b)"' % _VOLUME.encode())
_KEYS = {"scales", "data_type", "num_channels"}
_TYPES = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")


async def open_precomputed(folder: Folder) -> Content | None:
    info = await _read_info(folder) if await folder.has(_INFO) else None
    if info is None:
        return None
    with naming(folder.locate(_INFO)):
        scales = [expect(s, dict, "a scale") for s in expect(info.get("scales"), list, "scales")]
        keys = [expect(scale.get("key"), str, "a scale's key") for scale in scales]
        if not keys:
            raise Damaged("it has no scales")

    async def open_level(number: int) -> tuple[Array, Sequence[Axis]]:
        with naming(f"{folder.locate(_INFO)}, scale {brief(keys[number])}"):
            array = open_scale(folder, info, scales[number])
        array.depend_on(Marker(folder, _INFO, info))
        return array, array.axes

    return await Pyramid(keys, open_level).level(0)


async def _read_info(folder: Folder) -> dict[str, Any] | None:
    """Many things are called `info`, meshes and skeletons among them, so the content decides."""
    try:
        info = await read_json(folder, _INFO)
    except TooLarge:
        return None
    except Damaged:
        fetched = await folder.read(_INFO, limit=limits.METADATA_BYTES)
        if fetched and _SIGNATURE.search(fetched.data):
            raise
        return None
    claimed = info and (info.get("@type") == _VOLUME or len(_KEYS & info.keys()) >= 2)
    return info if claimed else None


def open_scale(volume: Folder, info: Mapping[str, Any], scale: Mapping[str, Any]) -> Scale:
    if "://" in scale["key"]:
        raise Damaged("its key is a URL, which leads out of the source")
    dtype, axes = _dtype(info), _axes(info, scale)
    codec = scale_codec(scale, dtype, tuple(axis.grid.size for axis in axes))
    kind = UnshardedScale if scale.get("sharding") is None else ShardedScale
    return kind(volume, info, scale, axes, codec)


def _dtype(info: Mapping[str, Any]) -> DType:
    name = expect(info.get("data_type"), str, "data_type")
    if not _TYPES.fullmatch(name.lower()):
        raise Damaged(f"the data_type {brief(name)} is not one that arrayfs knows")
    return np.dtype(name.lower())


def _axes(info: Mapping[str, Any], scale: Mapping[str, Any]) -> list[Axis]:
    (channels,) = expect_shape([info.get("num_channels")], "num_channels", least=1)
    shape = _triple(scale.get("size"), "size", 0)
    origin = _triple(scale.get("voxel_offset") or [0, 0, 0], "voxel_offset", -limits.FILE_BYTES)
    # Each chunk size is a whole copy of the data.
    choices = expect(scale.get("chunk_sizes"), list, "chunk_sizes")
    chunk = _triple(next(iter(choices), None), "the chunk size", 1)
    axes = [Axis(*each) for each in zip(shape, map(Grid, chunk), origin, strict=True)]
    axes = annotate(axes, list("xyz"), per_axis(scale.get("resolution"), 3))
    axes = [dataclasses.replace(axis, unit="nm" if axis.spacing else "") for axis in axes]
    return [*axes, Axis(channels, Grid(channels), label="channel")]


def _triple(value: object, what: str, least: int) -> tuple[int, ...]:
    """Writers that compute these in floating point leave `100.0`."""
    items = expect(value, list, what)
    whole = [int(n) if isinstance(n, float) and n.is_integer() else n for n in items]
    return expect_shape(whole, what, least, rank=3)
