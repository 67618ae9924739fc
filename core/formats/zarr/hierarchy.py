"""Recognising a folder as a zarr array or group."""

import dataclasses
from functools import partial

from arrayfs.core.base import names
from arrayfs.core.base.errors import Damaged, Denied, TooLarge, naming
from arrayfs.core.base.tasks import gather
from arrayfs.core.formats.common.pyramids import open_multiscales
from arrayfs.core.formats.zarr import v2, v3
from arrayfs.core.formats.zarr.array import ZarrArray, ZarrMetadata
from arrayfs.core.formats.zarr.rectilinear import make_array
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.content import Content, first_recognised
from arrayfs.core.model.group import FolderGroup
from arrayfs.core.model.marker import Marker


async def open_zarr(folder: Folder) -> Content | None:
    """Consolidated metadata is not used: it may be stale, and each node has its own."""
    node = await _read_node(folder)
    if isinstance(node, ZarrMetadata):
        return make_array(folder, await _with_coordinate_units(folder, node))
    return node and await open_multiscales(node, _open_level)


async def _open_level(folder: Folder) -> ZarrArray | None:
    node = await _read_node(folder)
    return make_array(folder, node) if isinstance(node, ZarrMetadata) else None


async def _read_node(folder: Folder) -> ZarrMetadata | FolderGroup | None:
    async def read(marker: str) -> ZarrMetadata | FolderGroup | None:
        return await _NODES[marker](folder) if await folder.has(marker) else None

    return await first_recognised(_NODES, read)


async def _read_v3(folder: Folder) -> ZarrMetadata | FolderGroup | None:
    document = await read_json(folder, "zarr.json")
    if document is None:
        return None
    with naming(folder.locate("zarr.json")):
        if document.get("node_type") != "array":
            return FolderGroup(folder, "zarr3", v3.parse_group(document), open_zarr)
        metadata = v3.parse_array(document)
    return dataclasses.replace(metadata, marker=Marker(folder, "zarr.json", document))


async def _read_v2_array(folder: Folder) -> ZarrMetadata | None:
    document, attributes = await gather(partial(read_json, folder), [".zarray", ".zattrs"])
    if document is None:
        return None
    with naming(folder.locate(".zarray")):
        metadata = v2.parse_array(document, attributes or {})
    return dataclasses.replace(metadata, marker=Marker(folder, ".zarray", document))


async def _read_v2_group(folder: Folder) -> FolderGroup | None:
    document, attributes = await gather(partial(read_json, folder), [".zgroup", ".zattrs"])
    if document is None:
        return None
    if document.get("zarr_format") != 2:
        raise Damaged(f"{folder.locate('.zgroup')}: zarr_format is not 2")
    return FolderGroup(folder, "zarr2", attributes or {}, open_zarr)


_NODES = {"zarr.json": _read_v3, ".zarray": _read_v2_array, ".zgroup": _read_v2_group}


async def _with_coordinate_units(folder: Folder, metadata: ZarrMetadata) -> ZarrMetadata:
    """xarray keeps the units of an axis in the sibling array that has the name of the axis."""

    async def units_of(label: str) -> object:
        if not names.is_usable(label):
            return None
        is_v2 = metadata.format == "zarr2"
        try:
            document = await read_json(folder, f"../{label}/{'.zattrs' if is_v2 else 'zarr.json'}")
        except (Damaged, Denied, TooLarge):
            return None  # A neighbour's fault, or the source's edge, must not hide this array.
        key = "_ARRAY_DIMENSIONS" if is_v2 else "dimension_names"
        if not document or document.get(key) != [label]:
            return None
        attributes = document if is_v2 else document.get("attributes")
        return attributes.get("units") if isinstance(attributes, dict) else None

    return dataclasses.replace(metadata, units=await gather(units_of, metadata.labels))
