"""Creating an array: at once, or as a draft that appears only when its chunks are stored."""

import json
import re
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Changed, Damaged, Exists, brief
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.metadata import dump_json, parse_json
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.stores.backend import Condition
from arrayfs.core.writing.documents import MARKERS, Documents, array_of, documents_for
from arrayfs.core.writing.rewriting import CONCURRENT_OBJECTS, until_unopposed
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.stored import objects_under
from arrayfs.core.writing.targets import storage_of

CLAIM = "arrayfs-creating.json"  # Holds the place of an array that a mount is still filling.

_NUMBERED = re.compile(r"c|[0-9]+([./][0-9]+)*")  # Chunks of zarr v2 and N5, or anyone's files.
_CHUNK_NAME = re.compile(
    r"c([./][0-9]+)+"  # zarr v3
    r"|[^/]+/((-?[0-9]+--?[0-9]+_?){3}(\.\w+)?|[0-9a-f]*\.shard)"  # precomputed
)
_DESCRIBING_KEYS = {"shape", "blockSize", "num_channels"}


@dataclass(frozen=True)
class Draft:
    """Its `array` can be written and read, but others find no array until `publish`."""

    folder: Folder
    documents: Documents
    array: ChunkedArray

    async def publish(self, *, exist_ok: bool = False) -> None:
        """Raises Exists if there is an array already, unless it is alike and `exist_ok`."""
        *extras, marker = self.documents
        if extras and not await self.folder.fresh().has(marker):
            for name in extras:
                with suppress(Changed):
                    await self._store(name)
        try:
            await self._store(marker)
        except Changed:
            if not exist_ok:
                raise Exists(f"{self.folder.locate()}: there is an array already") from None
            await self.existing()

    async def existing(self) -> ChunkedArray | None:
        """The array that is stored in its place, if any. Raises Exists if it is not alike."""
        folder, format = self.folder.fresh(), self.array.format
        if (main := await read_json(folder, MARKERS[format])) is None:
            return None
        documents = {MARKERS[format]: main}
        if format == "zarr2":
            documents[".zattrs"] = await read_json(folder, ".zattrs") or {}
        try:
            found = array_of(self.folder, format, documents, 0)
        except (Damaged, KeyError, IndexError, TypeError) as error:
            raise Exists(f"{folder.locate()}: there is something else already") from error
        if (theirs := _essence(found)) != (ours := _essence(self.array)):
            key = next(key for key in ours if ours[key] != theirs[key])
            raise Exists(
                f"{folder.locate()}: there is an array already, with the {key} {theirs[key]} "
                f"rather than {ours[key]}"
            )
        return found

    async def publish_level(self) -> None:
        """Add this precomputed scale to the volume that is there. Raises Exists if it has it."""
        (scale,) = (ours := self.documents["info"])["scales"]

        async def add() -> None:
            stored = await self.folder.fresh().read("info", limit=limits.METADATA_BYTES)
            if stored is None:
                await self._store("info")
                return
            info = parse_json(stored.data)
            if any(info.get(key) != ours[key] for key in ("data_type", "num_channels")):
                raise BadRequest(f"{self.folder.locate()}: its type or its channels are others")
            if any(each["key"] == scale["key"] for each in info["scales"]):
                raise Exists(f"{self.folder.locate()}: it has the scale {scale['key']} already")
            info["scales"] = sorted(
                [*info["scales"], scale], key=lambda s: np.prod(s["resolution"])
            )
            await self.folder.write("info", dump_json(info), replaces=stored.info)

        await until_unopposed(add)

    async def _store(self, name: str) -> None:
        await self.folder.write(name, dump_json(self.documents[name]), replaces=Condition.ABSENT)


def draft(folder: Folder, spec: ArraySpec) -> Draft:
    """Makes no request, so any number of processes may make the same one and write to it.

    Chunks that lie in `folder` already become its own; see `check_vacant` and `clear`.
    """
    try:
        spec = spec.completed()
        documents = json.loads(json.dumps(documents_for(spec), default=_plain))
        array = array_of(folder, spec.format, documents)
    except (BadRequest, Damaged) as error:
        cause = str(error).removeprefix(f"{folder.locate(MARKERS.get(spec.format, ''))}: ")
        raise BadRequest(f"{folder.locate()} cannot be created: {cause}") from error
    if array.dtype != spec.dtype:
        raise BadRequest(f"{folder.locate()} cannot be created: {spec.format} has no {spec.dtype}")
    storage_of(array)
    return Draft(folder, documents, array)


async def create(
    folder: Folder, spec: ArraySpec, *, exist_ok: bool = False, overwrite: bool = False
) -> ChunkedArray:
    """With `exist_ok` an array that is alike is opened instead. `overwrite` deletes any first."""
    if exist_ok and overwrite:
        raise BadRequest("exist_ok and overwrite exclude each other")
    new = draft(folder, spec)
    try:
        await (clear(folder) if overwrite else check_vacant(folder))
        await new.publish()
    except Exists:
        if not exist_ok:
            raise
        # Another creator may have stored only the first of its documents so far.
        if (found := await new.existing()) is None:
            if (await objects_under(folder)).keys() <= new.documents.keys():
                await new.publish(exist_ok=True)
            found = await new.existing()
        if found is None:
            raise
        return found
    return new.array


async def check_vacant(folder: Folder) -> None:
    """Raise Exists if anything lies in `folder`: a new array would take it for its chunks."""
    fresh = folder.fresh()
    async with aclosing(fresh.entries()) as entries:
        if await anext(entries, None) is None:
            return
    for marker in MARKERS.values():
        if await fresh.has(marker):
            raise Exists(f"{folder.locate()}: there is an array or group already")
    if names := await objects_under(folder, lambda _: False) or await objects_under(folder):
        raise Exists(f"{folder.locate()}: not empty; it holds {brief(min(names))}")


async def clear(folder: Folder, *, drafted: bool = False) -> None:
    """Delete the array in `folder`, or what is left of one. If anything else is there, nothing.

    Mere numbers pass for chunks only beside metadata, or where an array was `drafted`.
    """
    names = await objects_under(folder)
    markers = [name for name in MARKERS.values() if name in names]
    metadata = markers + [".zattrs"] * (".zattrs" in names)
    chunks = [name for name in names if name not in metadata and name != CLAIM]
    drafted = drafted or CLAIM in names
    foreign = [name for name in markers if not await _describes_array(folder, name)]
    foreign += [
        name
        for name in chunks
        if not (_CHUNK_NAME.fullmatch(name) or ((markers or drafted) and _NUMBERED.fullmatch(name)))
    ]
    if foreign:
        raise Exists(
            f"{folder.locate()}: not overwritten: {brief(min(foreign))} is no part of an array"
        )
    for name in metadata:  # First, so that no reader takes a deleted chunk for fill values.
        await folder.delete(name)
    await for_each(folder.delete, chunks, CONCURRENT_OBJECTS)
    if CLAIM in names:  # Last, so that what an interruption leaves can still be cleared.
        await folder.delete(CLAIM)


async def _describes_array(folder: Folder, name: str) -> bool:
    try:
        return bool(_DESCRIBING_KEYS & (await read_json(folder.fresh(), name) or {}).keys())
    except Damaged:
        return name in ("zarr.json", ".zarray")  # The other names are not the formats' alone.


def _essence(array: ChunkedArray) -> dict[str, Any]:
    storage = storage_of(array)
    return {
        "shape": array.shape,
        "dtype": array.dtype,
        "chunks": storage.chunk_shape,
        "shards": storage.shard_shape,
        "fill_value": repr(storage.fill[()]),
        "origin": tuple(axis.origin for axis in array.axes),
    }


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise BadRequest(f"{brief(value)} cannot be stored as JSON")
