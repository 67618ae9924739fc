"""What a new array is to be, and the checks that do not depend on its format."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.array import Axis
from arrayfs.core.model.axes import with_quantities
from arrayfs.core.numeric.dtypes import DType, kind_of, little_endian
from arrayfs.core.numeric.regions import Grid

_USUAL_CHUNK_BYTES = 2 * limits.MiB
_LEVELS = {"zstd": (1, range(1, 23)), "gzip": (1, range(10)), "blosc": (5, range(10))}
_CODECS = "none, zstd[:LEVEL], gzip[:LEVEL], blosc[:NAME][:LEVEL] or compressed_segmentation"


class Compression(NamedTuple):
    name: str
    level: int = 0
    cname: str = ""
    """The compressor within blosc."""

    def settings(self) -> dict[str, Any]:
        """The parameters, as numcodecs names them."""
        if self.cname:
            return {"cname": self.cname, "clevel": self.level, "shuffle": 1, "blocksize": 0}
        return {"level": self.level}


@dataclass(frozen=True)
class ArraySpec:
    """What is left empty gets a default. Each sequence has an item for each axis."""

    shape: Sequence[int]
    dtype: DType
    chunks: Sequence[int] = ()
    shards: Sequence[int] = ()
    format: str = ""
    codec: str = ""
    fill_value: Any = 0
    labels: Sequence[str] = ()
    units: Sequence[str | None] = ()
    """As in `info.json`, such as `4 nm`."""
    origin: Sequence[int] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Entries of the main metadata document that replace those which the format would write."""

    def completed(self, channel_axis: int | None) -> "ArraySpec":
        """Choose the chunks and convert all sizes to ints. Raises BadRequest if it is invalid."""
        dtype = little_endian(repack_fields(self.dtype, recurse=True))
        if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
            raise BadRequest(f"{dtype} is no type of a fixed size")
        shape = whole_numbers(self.shape, "shape", 0)
        for what in ("chunks", "shards", "labels", "units", "origin"):
            if (count := len(getattr(self, what))) not in (0, len(shape)):
                raise BadRequest(f"{what} has {count} items for {len(shape)} axes")
        if not all(isinstance(label, str) for label in self.labels):
            raise BadRequest(f"labels must be text, not {brief(self.labels)}")
        if len(named := list(filter(None, self.labels))) != len(set(named)):
            raise BadRequest(f"two axes have the same label in {brief(self.labels)}")
        shards = whole_numbers(self.shards, "shards", 1)
        chunks = whole_numbers(self.chunks, "chunks", 1)
        chunks = chunks or self._usual_chunks(shape, shards, range(len(shape))[:channel_axis])
        if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=False)):
            raise BadRequest(f"chunks {chunks} do not divide shards {shards}")
        origin = whole_numbers(self.origin, "origin", -limits.FILE_BYTES)
        return replace(self, shape=shape, dtype=dtype, chunks=chunks, shards=shards, origin=origin)

    def _usual_chunks(
        self, shape: Sequence[int], shards: Sequence[int], free: range
    ) -> tuple[int, ...]:
        """Halve the longest `free` axis until it is small. An axis of size 0 is meant to grow."""
        chunks = list(shards or (1 << (size - 1).bit_length() if size else 64 for size in shape))
        while math.prod(chunks) * self.dtype.itemsize > _USUAL_CHUNK_BYTES:
            if not (even := [axis for axis in free if chunks[axis] % 2 == 0]):
                break
            chunks[max(even, key=chunks.__getitem__)] //= 2
        if shards:
            return tuple(chunks)
        return tuple(min(chunk, size or chunk) for chunk, size in zip(chunks, shape, strict=True))

    def compression(self) -> Compression:
        name, *options = self.codec.lower().split(":")
        if name in ("none", "raw", "compressed_segmentation") and not options:
            return Compression("none" if name == "raw" else name)
        if name not in _LEVELS:
            raise BadRequest(f"the codec must be {_CODECS}, not {brief(self.codec)}")
        cname = "lz4" if name == "blosc" else ""
        if cname and options and not options[0].isdecimal():
            cname = options.pop(0)
            if cname not in blosc.list_compressors():
                raise BadRequest(f"blosc has {', '.join(blosc.list_compressors())}, not {cname!r}")
        usual, levels = _LEVELS[name]
        if options and (len(options) > 1 or options[0] not in map(str, levels)):
            raise BadRequest(f"the level of {name} must be from {levels[0]} to {levels[-1]}")
        return Compression(name, int(options[0]) if options else usual, cname)

    def measured_axes(self) -> list[Axis]:
        """Axes with the spacings and units that `units` spells."""
        return with_quantities([Axis(size, Grid(1)) for size in self.shape], list(self.units))

    def fill(self) -> NDArray[Any]:
        """The fill value as a 0-d array. The number 0 stands for zero bytes, whatever the type."""
        if self.fill_value is None or (type(self.fill_value) is int and not self.fill_value):
            return np.zeros((), self.dtype)
        try:
            fill = np.array(self.fill_value, self.dtype).reshape(())
            if kind_of(self.dtype) in "biu" and int(fill) != self.fill_value:
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            raise BadRequest(
                f"the fill_value {brief(self.fill_value)} is no {self.dtype}"
            ) from None
        return fill


def whole_numbers(values: Sequence[int], what: str, least: int) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise BadRequest(f"{what} must hold whole numbers, not {brief(values)}") from None
    if not all(least <= number <= limits.FILE_BYTES for number in numbers):
        raise BadRequest(f"each item of {what} must be from {least} to 2^63 - 1, not {numbers}")
    return numbers
