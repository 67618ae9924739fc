"""PyTorch's format from before 1.6, which is no zip.

Five pickles come first: a magic number, a version, facts about the machine, the saved object, and
the keys of its storages. Then comes each storage, behind its number of elements. All numbers are
little-endian, whatever the machine was.
"""

import io
import re
from functools import partial
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.formats.common.parsing import reserve_header
from arrayfs.core.formats.common.sniffing import HEAD_BYTES
from arrayfs.core.formats.pytorch.pickles import Global, Object, Persistent, parse_pickle
from arrayfs.core.formats.pytorch.storages import PARSED_GROWTH, Storages, element_bytes
from arrayfs.core.io.file import File
from arrayfs.core.model.manifest import Manifest
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine

# From protocol 4 on, a pickle starts with the length of a frame.
LEGACY_MAGIC = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", re.DOTALL
)
_VERSION = 1001
_COUNT_BYTES = 8


async def read_legacy(engine: Engine, file: File) -> Manifest:
    """Nothing tells how long the pickles are, so more is read until they are whole."""
    size = HEAD_BYTES
    while True:
        size = min(size, limits.TENSOR_HEADER_BYTES)
        async with reserve_header(engine, room := PARSED_GROWTH * min(size, file.size)):
            parse = partial(_parse, engine, file, await file.read_at(0, size))
            with naming(file.name):
                if manifest := await engine.compute(parse, room):
                    return manifest
            del parse  # Its bytes must not wait with us for the next turn.
        if size >= limits.TENSOR_HEADER_BYTES:
            raise TooLarge(f"{file.name}: its pickle is over the limit of 100 MB")
        size *= 4


def _parse(engine: Engine, file: File, head: Bytes) -> Manifest | None:
    """None if the pickles go on past `head`."""
    stream, references = io.BytesIO(head), list[Persistent]()
    try:
        _, version, _, root, keys = (parse_pickle(stream, references) for _ in range(5))
    except Damaged:
        if stream.tell() == len(head) < file.size:
            return None
        raise
    if version != _VERSION or not isinstance(keys, Object):
        raise Damaged(f"it is not of version {_VERSION} of PyTorch's format, or lists no storages")
    storages = _Storages(engine, file, references, keys.items, stream.tell())
    return storages.manifest(root, stream.tell())


class _Storages(Storages):
    def __init__(
        self, engine: Engine, file: File, references: list[Persistent], keys: list[Any], offset: int
    ) -> None:
        """The storages lie in the order of `keys`, from `offset` on."""
        super().__init__(engine, file)
        described: dict[str, tuple[str, int]] = {}
        for reference in references:
            match reference.id:
                case ("storage", Global(_, kind), str(key), _, int(count), *_) if (
                    0 <= count <= file.size
                ):
                    described.setdefault(key, (kind, count))
                case ("storage", *_):
                    raise Damaged("truncated, or a storage's description makes no sense")
        self._places: dict[str, tuple[int, range]] = {}
        for key in keys:
            if not isinstance(key, str) or key not in described:
                raise Damaged("it lists a storage that its pickle does not describe")
            (kind, count), start = described[key], offset + _COUNT_BYTES
            offset = start + count * element_bytes(kind)
            self._places[key] = count, range(start, offset)
        if offset > file.size:
            raise Damaged(f"truncated: it has {file.size} of {offset} bytes")

    def size(self, key: str) -> int:
        if key not in self._places:
            raise Damaged(f"its storage {brief(key)} is missing from the file")
        return len(self._places[key][1])

    async def open(self, key: str) -> File:
        count, part = self._places[key]
        stored = await self._file.read_at(part.start - _COUNT_BYTES, _COUNT_BYTES)
        if (found := int.from_bytes(stored, "little")) != count:
            raise Damaged(
                f"{self._file.name}: its storage {brief(key)} has {found} elements, not {count}"
            )
        return self._file.section(part.start, part.stop)
