"""A bag by itself, of Granular or of bagz: a dataset of one column."""

import posixpath
import re

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, Denied
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs import compression
from arrayfs.core.formats.bag.bag import Bag
from arrayfs.core.formats.common.shards import shard_file, shard_names, warn_of_gaps
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import Content
from arrayfs.core.model.records.dataset import (
    VALUE,
    Column,
    Dataset,
    Joined,
    Mask,
    Numbers,
    Record,
    Value,
)
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.values import BYTES
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND, ReadContext

SUFFIXES = (".bag", ".bagz")
_SHARD = re.compile(r"(?!limits\.).*(\.bagz|-[0-9]+-of-[0-9]+\.bag)", re.DOTALL)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ROS_MAGIC = b"#ROSBAG"  # Another format with the same suffix.
_CHECKED_RECORDS = 512


def _decompress(data: Bytes) -> Bytes:
    return compression.unzstd(data, limits.VALUE_BYTES) if data else data


class LoneBag(Dataset):
    def __init__(self, folder: Folder, format: str, bag: Bag, compressed: bool) -> None:
        super().__init__(
            folder.engine, bag.source.name, format, bag.length, {VALUE: Column("bytes")}
        )
        self._bag = bag
        self._unpack = _decompress if compressed else None

    async def locate(self, numbers: Numbers, mask: Mask, context: ReadContext) -> list[Record]:
        if mask is not None and VALUE not in mask:
            return [Record() for _ in numbers]
        return [
            Record([Value(VALUE, None, BYTES, self._bag.source, span, self._unpack)])
            for span in await self._bag.spans(numbers, context)
        ]


async def open_bag(folder: Folder, name: str, file: File) -> LoneBag:
    data, suffix = BufferedSource(folder, name, file), posixpath.splitext(name)[1].lower()
    if suffix != ".bagz" and (index := await _sibling(folder, name[: -len(suffix)] + ".idx")):
        return LoneBag(folder, "bag", Bag.split(data, index), False)
    if index := await _sibling(folder, f"limits.{name}"):
        bag = Bag.split(data, index)
    else:
        bag = await Bag.with_tail(data, may_list_starts=suffix != ".bagz")
    if suffix == ".bagz":
        return LoneBag(folder, "bagz", bag, await _is_compressed(bag))
    return LoneBag(folder, "bagz" if index else "bag", bag, False)


async def _sibling(folder: Folder, name: str) -> BufferedSource | None:
    try:
        return await BufferedSource.of(folder, name)
    except Denied:  # Stores deny a missing object to those who may not list.
        return None


async def _is_compressed(bag: Bag) -> bool:
    """Looks for zstd, since the suffix may lie. Two records are tried, as one may be damaged."""
    starts = [0]
    try:
        spans = await bag.spans(range(min(bag.length, _CHECKED_RECORDS)))
        starts += [span.start for span in spans if span][1:2]
    except Damaged:
        pass
    heads = [range(start, min(start + len(_ZSTD_MAGIC), bag.data_size)) for start in starts]
    return _ZSTD_MAGIC in map(bytes, await bag.source.read_ranges(heads, FOREGROUND))


async def _open_unnamed(folder: Folder, name: str, file: File) -> LoneBag | None:
    """A bag has no magic number, so the whole end of its index must make sense."""
    data = BufferedSource(folder, name, file)
    try:
        bag = await Bag.with_tail(data, may_list_starts=False)
        everything = range(bag.length)
        await bag.spans(everything[:_CHECKED_RECORDS])
        await bag.spans(everything[-_CHECKED_RECORDS:])
    except Damaged:
        return None
    if not bag.data_size:
        return None
    if await _is_compressed(bag):
        return LoneBag(folder, "bagz", bag, True)
    return LoneBag(folder, "bag", await Bag.with_tail(data), False)


async def open_lone_bag(folder: Folder, name: str, file: File) -> Content | None:
    dataset: LoneBag | None
    if not name.lower().endswith(SUFFIXES) or name.lower() in SUFFIXES:
        dataset = await _open_unnamed(folder, name, file)
    else:
        try:
            dataset = await open_bag(folder, name, file)
        except Damaged:
            if await file.read(0, len(_ROS_MAGIC)) == _ROS_MAGIC:
                return None
            raise
    return Records(dataset) if dataset else None


async def open_bag_shards(folder: Folder) -> Content | None:
    async def open_one(name: str) -> Dataset:
        return await open_bag(folder, name, await shard_file(folder, name))

    if not any(map(_SHARD.fullmatch, await shard_names(folder, every=False))):
        return None
    names = list(filter(_SHARD.fullmatch, await shard_names(folder, every=True)))
    return warn_of_gaps(folder, Joined(folder.locate(), await gather(open_one, names)), names)
