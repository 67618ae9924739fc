"""Links: pinning one when it is made, and following it only into places that are allowed.

Anybody may have written a dataset, so its links must not reach all that the reader has access to.
"""

import dataclasses
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import trio

from arrayfs.core.base.errors import BadRequest, Damaged, Denied, NotFound, brief
from arrayfs.core.datasets.cells import LinkRef
from arrayfs.core.datasets.values import Link
from arrayfs.core.datasets.volumes import CheckedVolume, check_length, digest_of
from arrayfs.core.io.bucket import Bucket, BucketFolder
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.io.connect import connect
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.object_file import ObjectFile
from arrayfs.core.io.source import FetchHint
from arrayfs.core.model.records.prefetch import SMALL_VALUE_BYTES
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.core.stores.sources import (
    Access,
    local_path,
    open_backend,
    scheme_of,
    split_repository,
)

_WEB = ("http", "https")
_OPEN_PLACES = 256


class Address(NamedTuple):
    root: str
    """A scheme with its host, bucket or repository. Empty on this machine."""
    names: tuple[str, ...]
    query: str = ""

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Refuses whatever a store might take for another place than it seems to be."""
        scheme, query = scheme_of(url), ""
        if (path := local_path(url)) is not None:
            root = ""
            if not path.startswith("/"):
                raise BadRequest("it is not absolute")
        elif scheme == "hf":
            root, path = split_repository(url)
        else:
            rest = url.partition("://")[2]
            if scheme in _WEB:
                rest, _, query = rest.partition("?")
            host, _, path = rest.partition("/")
            if not host or re.search(r"[@\\#?\s]", host):
                raise BadRequest("its host is missing or malformed, or comes with a login")
            root = f"{scheme}://{host.lower() if scheme in _WEB else host}"
            if scheme in _WEB:
                path = unquote(path, errors="surrogateescape")
        names = tuple(name for name in path.split("/") if name)
        # Some web servers decode twice, split at a backslash, or drop what follows a semicolon.
        parts = re.split(r"[/\\;]", unquote(path)) if scheme in (*_WEB, "hf") else names
        if {".", ".."} & set(parts) or "\0" in path:
            raise BadRequest("it holds `.`, `..` or a null character")
        return cls(root, names, query and f"?{query}")

    def below(self, place: "Address") -> str | None:
        """The key of this address relative to `place`; None if it lies outside."""
        depth = len(place.names)
        if self.root == place.root and self.names[:depth] == place.names:
            return "/".join(self.names[depth:]) or None
        return None


@dataclasses.dataclass
class _LinkScope:
    """Where a bucket's links may lead. A path may enter our own mount, so threads resolve it."""

    places: list[tuple[str, Address]] | None = None
    buckets: dict[str, Bucket] = dataclasses.field(default_factory=dict)


_scopes: WeakKeyDictionary[Bucket, _LinkScope] = WeakKeyDictionary()


async def _allowed(own: Bucket) -> list[tuple[str, Address]]:
    scope = _scopes.setdefault(own, _LinkScope())
    if scope.places is None:
        scope.places = await trio.to_thread.run_sync(list, _places(own), abandon_on_cancel=True)
    return scope.places


def _without_login(url: str) -> str:
    return re.sub("://[^/]*@", "://", url, count=1)


def _places(own: Bucket) -> Iterator[tuple[str, Address]]:
    backend = own.store.backend
    for place in [backend.url, *_access_of(own).allow_links]:
        try:
            if (path := local_path(place)) is None:
                yield place, Address.parse(_without_login(place))
                continue
            # Links are made with real paths. The other spelling serves data that has moved since.
            for spelling in dict.fromkeys([os.path.realpath(path), os.path.abspath(path)]):
                yield spelling, Address.parse(spelling)
        except BadRequest as error:
            if place != backend.url:
                raise BadRequest(
                    f"bad allow-links {brief(_without_login(place), 200)}: {error}"
                ) from error


def _access_of(bucket: Bucket) -> Access:
    access = bucket.store.backend.access
    return access if isinstance(access, Access) else Access()


async def _bucket_at(own: Bucket, source: str) -> Bucket:
    """Opens a link's store. A local one is confined, so that no symbolic link leads out of it."""
    access = Access(_access_of(own).anonymous, confined=True)
    # An endpoint or a key file is for one kind of store: that of the source, if it takes any.
    if scheme_of(own.store.backend.url) in (scheme_of(source), ""):
        access = dataclasses.replace(_access_of(own), confined=True)
    known = _scopes.setdefault(own, _LinkScope()).buckets
    if source not in known:
        backend = await trio.to_thread.run_sync(
            open_backend, source, access, abandon_on_cancel=True
        )
        if len(known) >= _OPEN_PLACES:
            del known[next(iter(known))]
        bucket = connect(own.engine, backend, ttl=own.ttl, timeout=own.store.timeout)
        known.setdefault(source, bucket)
    return known[source]


async def _follow(near: Folder, url: str) -> BufferedSource | None:
    try:
        address = Address.parse(url)
    except BadRequest as error:
        raise Denied(f"the link {brief(url, 300)} is not followed: {error}") from error
    refusal = None
    for source, place in await _allowed(near.bucket) if isinstance(near, BucketFolder) else ():
        if (key := address.below(place)) is None:
            continue
        assert isinstance(near, BucketFolder)
        if place.root and source == near.bucket.store.backend.url and not address.query:
            return await BufferedSource.of(near.bucket.folder("", near.since), key)
        if address.query:
            source = source.partition("?")[0] + address.query
        try:
            bucket = await _bucket_at(near.bucket, source)
            return await BufferedSource.of(bucket.folder("", near.since), key)
        except Denied as error:  # A symbolic link may lead into another of the places.
            refusal = error
    raise refusal or Denied(
        f"the link {brief(url, 300)} leads out of the source; to follow it, allow its place with "
        f"--allow-links {brief(posixpath.dirname(url.partition('?')[0]), 300)}"
    )


def _stamp(url: str, info: ObjectInfo) -> str:
    # A local generation holds the inode, which differs between machines and after a restore.
    return f"{info.size} {info.generation if local_path(url) is None else info.mtime_ns}"


class LinkedVolume(CheckedVolume):
    """The target of links that have the same URL and stamp."""

    def __init__(self, near: Folder, cell: LinkRef) -> None:
        super().__init__(near, brief(cell.url, 300))
        self._near = near
        self._url = cell.url
        self._opened: BufferedSource | None = None
        self._stamp = cell.pin if isinstance(cell.pin, str) else None

    def add(self, cell: LinkRef) -> range:
        span = range(cell.offset, cell.offset + cell.size)
        if isinstance(cell.pin, bytes):
            self.expect(span, cell.pin, "it has changed since it was linked")
        return span

    async def stored_section(self, span: range) -> File:
        return (await self._open_up_to(span.stop)).section(span.start, span.stop)

    async def _fetch(
        self, spans: Sequence[range], context: ReadContext, hint: FetchHint
    ) -> list[Bytes]:
        target = await self._open_up_to(max(span.stop for span in spans))
        return await target.read_ranges(spans, context, hint)

    async def _open_up_to(self, end: int) -> BufferedSource:
        self._opened = self._opened or await self._open()
        check_length(self._opened, end)
        return self._opened

    async def _open(self) -> BufferedSource:
        volume = await _follow(self._near, self._url)
        if volume is None:
            raise Damaged(f"{self.name}: the target of this link is gone")
        assert isinstance(volume.file, ObjectFile)
        if self._stamp not in (None, _stamp(self._url, volume.file.info)):
            raise Damaged(f"{self.name}: it has changed since it was linked")
        return volume


async def stat_remote(near: Folder, url: str) -> ObjectInfo:
    """Stats a link's target. The user gave this link, so `--allow-links` does not apply."""
    try:
        address = Address.parse(url)
    except BadRequest as error:
        raise BadRequest(f"bad link {brief(_without_login(url), 300)}: {error}") from error
    assert isinstance(near, BucketFolder)
    source = address.root + "/" * bool(address.query) + address.query
    try:
        return await (await _bucket_at(near.bucket, source)).store.stat("/".join(address.names))
    except NotFound as error:
        raise NotFound(f"{url}: the target of this link does not exist") from error


def pin_remote(link: Link, info: ObjectInfo, type: str, role: int) -> LinkRef:
    size, stamp = _size(link, info.size), _stamp(link.url, info)
    return LinkRef(type, role, size, link.url, link.offset, stamp)


def pin_local(link: Link, path: str, type: str, role: int) -> LinkRef:
    """Blocks. A small range is hashed, so that only a change of its bytes breaks the link."""
    path = os.path.realpath(path)
    if not os.path.isfile(path):
        raise NotFound(f"{link.url}: the target of this link is no file")
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        size = _size(link, status.st_size)
        pin: bytes | str = _stamp(path, ObjectInfo(status.st_size, "", status.st_mtime_ns))
        if size <= SMALL_VALUE_BYTES:
            pin = digest_of(os.pread(file.fileno(), size, link.offset))
    return LinkRef(type, role, size, path, link.offset, pin)


def _size(link: Link, total: int) -> int:
    size = total - link.offset if link.size is None else link.size
    if size < 0 or link.offset + size > total:
        raise BadRequest(f"{link.url}: the link reaches past the end of its {total} bytes")
    return size
