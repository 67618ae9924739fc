"""xarray keeps the units of an axis with its coordinates: the array next door of that name."""

import dataclasses

from arrayfs.core.base import names
from arrayfs.core.base.errors import Damaged, Denied, TooLarge
from arrayfs.core.base.tasks import gather
from arrayfs.core.formats.zarr.array import ZarrMetadata
from arrayfs.core.io.folder import Folder, read_json


async def with_coordinate_units(folder: Folder, metadata: ZarrMetadata) -> ZarrMetadata:
    async def units_of(label: str) -> object:
        if not names.is_usable(label):
            return None
        is_v2 = metadata.format == "zarr2"
        try:
            document = await read_json(folder, f"../{label}/{'.zattrs' if is_v2 else 'zarr.json'}")
        except (Damaged, Denied, TooLarge):
            return None  # A neighbour's fault, or the source's edge, must not hide this array.
        if not document or document.get("_ARRAY_DIMENSIONS" if is_v2 else "dimension_names") != [
            label
        ]:
            return None
        attributes = document if is_v2 else document.get("attributes")
        return attributes.get("units") if isinstance(attributes, dict) else None

    return dataclasses.replace(metadata, units=await gather(units_of, metadata.labels))
