"""TensorStore's OCDBT database: a manifest, and a B+tree from keys to ranges of data files."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.checksums import crc32c
from arrayfs.core.codecs.cursor import Cursor
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import ObjectId
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.stores.backend import Span

MANIFEST = "manifest.ocdbt"

_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_EMPTY_TREE = (1 << 64) - 1
_KEY_OVERHEAD = 200
_NODE_OVERHEAD = 8192
_PARSED_GROWTH = 30


class Reference(NamedTuple):
    """Bytes of a data file, whose path is relative to the database's folder."""

    path: str
    start: int
    size: int


Value: TypeAlias = Reference | bytes


class _Node(NamedTuple):
    where: Reference
    base: str
    """What the paths in it are relative to."""
    height: int
    prefix: bytes


async def read_range(folder: Folder, where: Reference, context: ReadContext = FOREGROUND) -> Bytes:
    """Data files never change, so no version is pinned. One that is gone is never a fill value."""
    span = Span(where.start, where.start + where.size)
    fetched = await folder.read(where.path, span, limit=where.size, context=context)
    if fetched is None:
        raise Damaged(f"{folder.locate(where.path)}: this OCDBT data file is missing")
    if len(fetched.data) < where.size:
        folder.forget(where.path)
        raise Damaged(
            f"{folder.locate(where.path)}: truncated: it has {fetched.info.size} of "
            f"{span.stop} bytes"
        )
    return fetched.data


class Database(NamedTuple):
    id: ObjectId
    values: dict[str, Value]


async def read_database(folder: Folder) -> Database:
    """Every key of the latest version."""
    reader = _Reader(folder)
    root = await reader.root()

    async def load() -> tuple[dict[str, Value], int]:
        level = [root] if root else []
        while level:
            level = list(itertools.chain.from_iterable(await gather(reader.visit, level)))
        return reader.values, reader.spent

    id = folder.id.derived(ascii(root))
    values, _ = await folder.engine.cached(("ocdbt", *id), load, lambda loaded: loaded[1])
    return Database(id, values)


class _Reader:
    def __init__(self, folder: Folder) -> None:
        self.values: dict[str, Value] = {}
        self.spent = 0
        self._folder = folder

    async def root(self) -> _Node | None:
        cursor = await self._manifest(MANIFEST)
        name = MANIFEST
        with naming(self._folder.locate(MANIFEST)):
            numbered = _skip_configuration(cursor)
        if numbered:
            found = [entry.name async for entry in self._folder.entries()]
            name = max((n for n in found if n.startswith("manifest.0")), default="")
            if not name:
                return None
            cursor = await self._manifest(name)
        with naming(self._folder.locate(name)):
            if numbered:
                _skip_configuration(cursor)
            files = self._files(cursor, "")
            count = len(cursor.varints(cursor.varint()))
            heights = cursor.take(count)
            numbers, starts, sizes = (cursor.varints(count) for _ in range(3))
            if not count or starts[-1] == _EMPTY_TREE:
                return None
            base, where = _reference(files, numbers[-1], starts[-1], sizes[-1])
            return _Node(where, base, heights[-1], b"")

    async def _manifest(self, name: str) -> Cursor:
        fetched = await self._folder.read(name, limit=limits.METADATA_BYTES)
        with naming(self._folder.locate(name)):
            if fetched is None:
                raise Damaged("it is missing")
            return self._unwrap(fetched.data, _MANIFEST_MAGIC)

    async def visit(self, node: _Node) -> list[_Node]:
        """Keep the values of a leaf, or give the children of any other node."""
        subject = f"{self._folder.locate(node.where.path)}, the node at byte {node.where.start}"
        with naming(subject):
            self._spend(node.where.size + _NODE_OVERHEAD)
        data = await read_range(self._folder, node.where)
        parse = partial(self._parse, node, data)
        try:
            with naming(subject):
                return await self._folder.engine.compute(parse, _PARSED_GROWTH * len(data))
        except Damaged:
            self._folder.forget(node.where.path)
            raise

    def _parse(self, node: _Node, data: Bytes) -> list[_Node]:
        cursor = self._unwrap(data, _NODE_MAGIC)
        if (height := cursor.byte()) != node.height:  # Which also rules out cycles.
            raise Damaged(f"its height is {height} where {node.height} is expected")
        files = self._files(cursor, node.base)
        count = cursor.varint()
        keys, common = self._strings(cursor, count, len(node.prefix), extra=height > 0)
        if height:
            columns = zip(keys, common, *(cursor.varints(count) for _ in range(3)), strict=True)
            children = []
            for key, length, *place in columns:
                base, where = _reference(files, *place)
                children.append(_Node(where, base, height - 1, node.prefix + key[:length]))
            return children
        sizes, kinds = cursor.varints(count), cursor.varints(count)
        if max(kinds, default=0) > 1:
            raise Damaged(f"value kind {max(kinds)} is unknown")
        places = zip(cursor.varints(sum(kinds)), cursor.varints(sum(kinds)), strict=True)
        for key, size, kind in zip(keys, sizes, kinds, strict=True):
            value = _reference(files, *next(places), size)[1] if kind else bytes(cursor.take(size))
            self.values[(node.prefix + key).decode(errors="surrogateescape")] = value
        return []

    def _unwrap(self, data: Bytes, magic: bytes) -> Cursor:
        data = memoryview(data)
        cursor = Cursor(data[:-4])
        if cursor.take(4) != magic:
            raise Damaged("it does not start with OCDBT's magic number")
        if (stated := cursor.fixed(8)) != len(data):
            raise Damaged(f"truncated or padded: it has {len(data)} bytes and states {stated}")
        if crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise Damaged("its CRC-32C checksum does not match")
        version, method = cursor.varints(2)
        if version or method > 1:
            raise Damaged(f"OCDBT version {version} with compression {method} is not supported")
        if not method:
            return cursor
        room = max(0, limits.OCDBT_TREE_BYTES - self.spent)
        body = compression.unzstd(cursor.take(cursor.remaining), min(room, 128 * limits.MiB))
        self._spend(len(body))
        return Cursor(body)

    def _strings(
        self, cursor: Cursor, count: int, prefix: int, extra: bool
    ) -> tuple[list[bytes], list[int]]:
        """Front-coded strings, and the `extra` column that lies between their lengths and bytes."""
        self._spend(cursor.checked(count) * (_KEY_OVERHEAD + prefix))
        shared = [0, *cursor.varints(count - 1)] if count else []
        fresh = cursor.varints(count)
        column = cursor.varints(count) if extra else []
        strings, last = [], b""
        for kept, added in zip(shared, fresh, strict=True):
            if kept > len(last):
                raise Damaged("a key shares more than the key before it has")
            self._spend(kept)
            strings.append(last := last[:kept] + cursor.take(added))
        return strings, column

    def _files(self, cursor: Cursor, base: str) -> list[tuple[str, str]]:
        """Each data file's path, and the base of the paths in the nodes that it holds."""
        paths, lengths = self._strings(cursor, cursor.varint(), 2 * len(base), extra=True)
        return [
            (base + path.decode(errors="replace"), base + path[:length].decode(errors="replace"))
            for path, length in zip(paths, lengths, strict=True)
        ]

    def _spend(self, size: int) -> None:
        self.spent += size
        if self.spent > limits.OCDBT_TREE_BYTES:
            limit = limits.human_size(limits.OCDBT_TREE_BYTES)
            raise TooLarge(f"in memory, the OCDBT tree would be over the limit of {limit}")


def _skip_configuration(cursor: Cursor) -> bool:
    """Whether the versions are kept in numbered manifests instead."""
    cursor.take(16)
    kind, _, _ = cursor.varints(3)
    cursor.byte()
    method = cursor.varint()
    if kind > 1 or method > 1:
        raise Damaged(f"manifest kind {kind} with compression {method} is not supported")
    cursor.take(4 * method)
    return kind == 1


def _reference(
    files: Sequence[tuple[str, str]], number: int, start: int, size: int
) -> tuple[str, Reference]:
    if number >= len(files):
        raise Damaged(f"it points to data file {number} of {len(files)}")
    path, base = files[number]
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise Damaged(f"the path {brief(path)} leads outside the database's folder")
    if start + size > limits.FILE_BYTES:
        raise Damaged(f"it points past the end of {brief(path)}")
    return base, Reference(path, start, size)
