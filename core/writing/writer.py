"""What a format supplies so that its arrays can be created, written, resized and copied to."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from arrayfs.core.base.errors import Changed, Damaged, Exists
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.array import Array
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.marker import Marker
from arrayfs.core.model.multiscale import Level
from arrayfs.core.stores.backend import Condition
from arrayfs.core.writing.encoder import ChunkEncoder
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.targets import encoder_of

Documents: TypeAlias = dict[str, dict[str, Any]]
"""JSON metadata by file name, in the order of storing. The last one makes the array appear."""
Note: TypeAlias = Callable[[str], None]
"""Tells the user what a copy loses."""
Prepare: TypeAlias = Callable[[Folder, ArraySpec], "PendingArray"]


class ArrayWriter(ABC):
    """It has no state and makes no requests. An `array` argument is always of its own format."""

    name: str
    """The value of `format=`, and the `format` of its arrays."""
    marker: str
    """The name of the main metadata document."""
    shape_key: str
    """A key that the marker of every array has, and that of a group lacks."""
    marker_is_unique = False
    """Whether no other program uses that name, so that even a damaged marker may be deleted."""
    other_documents: tuple[str, ...] = ()
    chunk_names: str | None = None
    """A regular expression for the paths of chunks, unless those are only numbers."""
    suffix: str | None = None
    """A new array whose name ends in this gets this format by default."""
    default_codec = "none"
    features: tuple[str, ...] = ()
    """Which it has of "shards", "origin", "fill_value" and "compressed_segmentation"."""
    channel_axis: int | None = None
    """Set if the last axis is always this one. Chunks span it, and its size never changes."""
    pyramid_name: str | None = None
    """What its pyramids are called, if it implements `next_level`."""

    @abstractmethod
    def documents(self, spec: ArraySpec) -> Documents:
        """The metadata for a completed `spec`. Raises BadRequest if the format cannot hold it."""

    @abstractmethod
    def open(self, folder: Folder, documents: Documents) -> ChunkedArray:
        """The array that `documents` describe. They need not be stored yet."""

    @abstractmethod
    def encoder(self, array: Any) -> ChunkEncoder: ...

    @abstractmethod
    def layout(self, array: Any) -> dict[str, Any]:
        """What else besides dtype and chunk shape makes an open array stale if it changes."""

    def metadata_folder(self, array: Any) -> Folder:
        folder: Folder = array.folder
        return folder

    def reopen(self, array: Any, folder: Folder, marker: dict[str, Any]) -> ChunkedArray | None:
        """`array` as a newer `marker` describes it. None if that lists only other levels."""
        return self.open(folder, {self.marker: marker})

    @abstractmethod
    def set_shape(self, array: Any, marker: dict[str, Any], shape: list[int]) -> None: ...

    def reserved_attributes(self, source: Array, format: str) -> set[str]:
        """The attributes to drop when `source` is copied to `format`. One of them is this one."""
        return set()

    def adapt(self, spec: ArraySpec, source: Array, note: Note) -> ArraySpec:
        """Adjust the spec for a copy of `source` to what this format can hold."""
        return spec

    def first_level(
        self, prepare: Prepare, folder: Folder, spec: ArraySpec, source: Array
    ) -> "Destination":
        """Plan a new pyramid in `folder`, with a copy of `source` as its finest level."""
        return prepare(folder, spec).as_destination()

    def next_level(self, prepare: Prepare, folder: Folder, level: "NewLevel") -> "Destination":
        """Plan a coarser level for the pyramid in `folder`."""
        raise NotImplementedError


def writer_of(array: Array) -> ArrayWriter | None:
    return array.writer() if isinstance(array, ChunkedArray) and array.writer else None


@dataclass(frozen=True)
class PendingArray:
    """Its `array` can be written and read, but others find no array there until `publish`."""

    writer: ArrayWriter
    folder: Folder
    documents: Documents
    array: ChunkedArray

    async def publish(self, *, exist_ok: bool = False) -> None:
        """Store the metadata. Raises Exists if an array is there, unless alike and `exist_ok`."""
        *extras, marker = self.documents
        if extras and not await self.folder.fresh().has(marker):
            for name in extras:
                with suppress(Changed):
                    await self.store(name)
        try:
            await self.store(marker)
        except Changed:
            if not exist_ok:
                raise Exists(f"{self.folder.locate()}: there is an array already") from None
            await self.existing()
        self.array.depend_on(Marker(self.folder, marker, self.documents[marker]))

    async def existing(self) -> ChunkedArray | None:
        """The array that is stored in its place, if any. Raises Exists if it is not alike."""
        folder, writer = self.folder.fresh(), self.writer
        if (marker := await read_json(folder, writer.marker)) is None:
            return None
        others = {name: await read_json(folder, name) or {} for name in writer.other_documents}
        try:
            found = writer.open(self.folder, others | {writer.marker: marker})
        except (Damaged, KeyError, IndexError, TypeError) as error:
            raise Exists(f"{folder.locate()}: there is something else already") from error
        if (theirs := _schema(found)) != (ours := _schema(self.array)):
            key = next(key for key in ours if ours[key] != theirs[key])
            raise Exists(
                f"{folder.locate()}: there is an array already, with the {key} {theirs[key]} "
                f"rather than {ours[key]}"
            )
        found.depend_on(Marker(folder, writer.marker, marker))
        return found

    def as_destination(self) -> "Destination":
        return Destination(self, partial(self.publish, exist_ok=True))

    async def store(self, name: str) -> None:
        await self.folder.write(name, dump_json(self.documents[name]), replaces=Condition.ABSENT)


def _schema(array: ChunkedArray) -> dict[str, Any]:
    encoder = encoder_of(array)
    return {
        "shape": array.shape,
        "dtype": array.dtype,
        "chunks": encoder.chunk_shape,
        "shards": encoder.shard_shape,
        "fill_value": repr(encoder.fill[()]),
        "origin": tuple(axis.origin for axis in array.axes),
    }


class NewLevel(NamedTuple):
    spec: ArraySpec
    finest: Level
    coarsest: Level
    factors: Sequence[float]
    """How much coarser than `finest` each axis is."""


class Destination(NamedTuple):
    """Where a copy goes, and how to make it appear once its chunks are stored."""

    pending: PendingArray
    publish: Callable[[], Awaitable[None]]
    is_level: bool = False
    path: str = ""
    """The path from the URL that the user gave to the folder of `pending`."""
    subfolder: str = ""
    """The path from there to the folder that holds only this copy's objects."""
