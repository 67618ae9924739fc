"""The map of a volume that a dataset has only in part: in which bags its ranges lie.

Maps let `copy` and `gc` leave values out without changing any reference, or any version's id.
"""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import msgpack

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, naming
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.io.folder import Folder
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.backend import Condition, Expected

_EXTENT_WEIGHT = 250


def map_name(subdir: str, volume: bytes) -> str:
    return f"{subdir}/{volume.hex()}.map"


class Extent(NamedTuple):
    """`size` bytes from `offset` of the volume, which lie in `bag` from `at` on."""

    offset: int
    size: int
    bag: bytes
    at: int

    @property
    def span(self) -> range:
        return range(self.at, self.at + self.size)


class VolumeMap:
    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        self.extents: list[Extent] = []
        for each in sorted(extents):
            last = self.extents[-1] if self.extents else Extent(0, 0, b"", 0)
            if (gap := each.offset - last.offset - last.size) < 0:
                raise Damaged("two ranges of a volume overlap")
            if not gap and (each.bag, each.at) == (last.bag, last.span.stop):
                self.extents[-1] = last._replace(size=last.size + each.size)
            else:
                self.extents.append(each)

    @classmethod
    def parse(cls, data: Bytes) -> Self:
        try:
            extents = [Extent(*fields) for fields in msgpack.unpackb(data)]
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise Damaged("it is malformed") from error
        for each in extents:
            is_typed = tuple(map(type, each)) == (int, int, bytes, int)
            if not is_typed or len(each.bag) != ID_BYTES or min(each.size - 1, each.at) < 0:
                raise Damaged("it is malformed")
        return cls(extents)

    def dump(self) -> bytes:
        return bytes(msgpack.packb(self.extents))

    def overlaid(self, other: "VolumeMap") -> "VolumeMap":
        """A map with the extents of both. Where they overlap, those of `other` win."""
        starts = [0, *(each.offset + each.size for each in other.extents)]
        stops = [*(each.offset for each in other.extents), limits.FILE_BYTES]
        gaps = map(range, starts, stops)
        return VolumeMap([*other.extents, *(each for gap in gaps for each in self._within(gap))])

    def pieces(self, span: range) -> list[Extent] | None:
        """The extents that make up `span`; None if any of it is missing."""
        found = list(self._within(span))
        return found if sum(each.size for each in found) == len(span) else None

    def extent_of(self, offset: int, size: int) -> Extent | None:
        """Where one value or page lies, which is never split; None if it is not there."""
        pieces = self.pieces(range(offset, offset + size))
        return pieces[0] if pieces and len(pieces) == 1 else None

    def _within(self, span: range) -> Iterator[Extent]:
        first = bisect.bisect_right(self.extents, span.start, key=lambda each: each.offset)
        for index in range(max(0, first - 1), len(self.extents)):
            if (each := self.extents[index]).offset >= span.stop:
                return
            start, stop = max(span.start, each.offset), min(span.stop, each.offset + each.size)
            if start < stop:
                yield Extent(start, stop - start, each.bag, each.at + start - each.offset)


async def read_map(folder: Folder, name: str) -> tuple[VolumeMap, Expected]:
    """The map, empty if there is none, and the condition under which to replace it."""
    if (fetched := await folder.read(name, limit=limits.METADATA_BYTES)) is None:
        return VolumeMap(), Condition.ABSENT

    async def parse() -> VolumeMap:
        with naming(folder.locate(name)):
            return VolumeMap.parse(fetched.data)

    key = "volume map", *folder.id.derived(name), fetched.info
    found = await folder.engine.cached(key, parse, lambda m: _EXTENT_WEIGHT * (len(m.extents) + 1))
    return found, fetched.info
