"""What is behind an `@`, as nodes: `info.json`, and the names of `core.paths`."""

import math
import time
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field

from arrayfs.core.base import names
from arrayfs.core.base.errors import BadRequest, Changed, TooLarge
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.io.bucket import Bucket
from arrayfs.core.io.file import File
from arrayfs.core.model.content import Content, Item
from arrayfs.core.namespace import paths, registry
from arrayfs.core.namespace.nodes import Directory, FileNode, Node
from arrayfs.core.namespace.registry import INFO
from arrayfs.core.runtime.buffers import Bytes


@dataclass(eq=False)
class Opening:
    """One look inside something. An array has no one version, so this stands in for it."""

    bucket: Bucket
    key: str
    expires: float
    scope: str = ""
    began: float = math.inf
    """It ends early once this process has written under the prefix `scope` since then."""
    mtime_ns: int = field(default_factory=time.time_ns)
    """Chunks change without the metadata, so any older time would mislead make and rsync."""

    @property
    def deadline(self) -> float:
        return -math.inf if self.bucket.has_written(self.scope, self.began) else self.expires

    def expire(self) -> None:
        self.expires = -math.inf
        self.bucket.forget(self.key)

    @contextmanager
    def expiring_on_change(self) -> Iterator[None]:
        """Finding a name may read an index, which would fail until the TTL once it has changed."""
        try:
            yield
        except Changed:
            self.expire()
            raise


class DerivedNode(FileNode):
    __slots__ = ("_file", "_opening")
    derived = True

    def __init__(self, opening: Opening, file: File) -> None:
        self._opening = opening
        self._file = file

    @property
    def expires(self) -> float:
        return self._opening.deadline

    @property
    def mtime_ns(self) -> int:
        return self._opening.mtime_ns

    @property
    def size(self) -> int:
        return self._file.size

    @property
    def version(self) -> Hashable:
        return self._opening

    def file(self) -> File:
        return self._file

    def expire(self) -> None:
        self._opening.expire()


class InsideDirectory(Directory):
    __slots__ = ("_opening", "_views", "content")
    holds_state = True

    def __init__(self, opening: Opening, content: Content, views: int = 0) -> None:
        self.content = content
        self._opening = opening
        self._views = views

    @property
    def expires(self) -> float:
        return self._opening.deadline

    @property
    def mtime_ns(self) -> int:
        return self._opening.mtime_ns

    async def lookup(self, name: str) -> Node:
        content = self.content
        with self._opening.expiring_on_change():
            # In a mere folder of members it is unlisted, and a member of that name comes first.
            if name == INFO and (content.kind or not await content.member(INFO)):
                return self._node(await _InfoFile.of(self._opening.bucket, content))
            return self._node(*await paths.lookup(content, name, self._views))

    async def entries(self) -> AsyncGenerator[tuple[str, Node | None]]:
        encodings = registry.encodings_for(self.content)
        for name in [name for name, encoding in encodings.items() if encoding.listed]:
            with suppress(TooLarge, BadRequest):  # Asking for it by name tells why.
                yield name, await self.lookup(name)
        if self.content.kind:
            yield INFO, await self.lookup(INFO)
        reserved = registry.own_names(self.content)
        with self._opening.expiring_on_change():
            async with aclosing(self.content.members()) as members:
                async for member in members:
                    node = self._node(member.file) if member.file else None
                    yield names.escape(member.name, reserved), node

    def _node(self, item: Item, views: int = 0) -> Node:
        if isinstance(item, File):
            return DerivedNode(self._opening, item)
        return InsideDirectory(self._opening, item, views)


class _InfoFile(File):
    """Its text lives in the cache and is made again at need: attributes can be large."""

    def __init__(self, bucket: Bucket, content: Content) -> None:
        self.name = content.name
        self._engine = bucket.engine
        self._content = content

    @classmethod
    async def of(cls, bucket: Bucket, content: Content) -> File:
        file = cls(bucket, content)
        file.size = len(await file._text())
        return file

    async def read(self, offset: int, size: int) -> Bytes:
        return memoryview(await self._text())[offset : offset + size]

    async def _text(self) -> bytes:
        return await self._engine.cached(("text", *self.id), self._describe, len)

    async def _describe(self) -> bytes:
        content = self._content
        return dump_json(
            {
                "kind": content.kind or "group",
                "format": content.format,
                **await content.describe(),
                "files": sorted(registry.own_names(content)),
                "views": list(registry.verbs_for(content)),
            }
        )
