"""Blocking access to the files that a build reads.

Files in a store are read through `Folder` and `File`. Local files are read directly: a small one
takes less time than the round trip to the engine's thread, and a `Folder` does not list the broken
links and unreadable folders that a build must report.
"""

import io
import os
import posixpath
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

import trio

from arrayfs.core.api import blocking
from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Denied, NotFound, StoreFailed, TooLarge
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.datasets.values import Link
from arrayfs.core.io.bridge import BlockingFile
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.io.file import File
from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.core.stores.sources import Access, local_path, scheme_of, split_repository

_JUNK = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
_JUNK |= {"$recycle.bin", "system volume information", "__pycache__"}
_SMALL_FILE_BYTES = 4 * MiB
_PREFETCH_FILES = 64
_PREFETCH_BYTES = 64 * MiB


def _is_junk(name: str) -> bool:
    """Whether an operating system or an editor made the file for its own use."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


class SourceFolder:
    """The folder `prefix` of a store, or of a local folder. All paths are relative to it."""

    def __init__(self, source: str, prefix: str, access: Access) -> None:
        async def connect() -> BucketFolder:
            bucket = self._runtime.bucket(source, access)
            await bucket.store.check()
            return bucket.folder("", trio.current_time())

        self._runtime = blocking.runtime()
        self._infos: dict[str, ObjectInfo] = {}
        self._prefix = prefix and prefix + "/"
        self._local = ""
        if (root := local_path(source)) is not None:
            self._local = os.path.join(os.path.abspath(root), prefix, "")
        else:
            self._folder = self._runtime.run(connect)

    def locate(self, path: str = "") -> str:
        if self._local:
            return (self._local + path).rstrip("/") or "/"
        return self._folder.locate(self._prefix + path)

    def is_file(self, path: str) -> bool:
        if self._local:
            return os.path.isfile(self._local + path)
        return self._runtime.run(partial(self._folder.file, self._prefix + path)) is not None

    def walk(self) -> list[str]:
        """The paths of all files at any depth, except for junk."""
        if self._local:
            return list(_walk_local(self._local))
        below = self._folder.bucket.store.objects_below
        found = self._runtime.run(partial(below, self._prefix, _is_junk, _PREFETCH_FILES))
        for path, info in found.items():
            if (name := path.rpartition("/")[2]) and not _is_junk(name):
                self._infos[path] = info
        return list(self._infos)

    @contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        if self._local:
            with open_local(self._local + path) as stream:
                yield stream
            return
        file = self._runtime.run(self._runtime.run(partial(self._file, path)).open)
        token = self._runtime.token
        try:
            yield io.BufferedReader(BlockingFile(file.size, file.read, token), 64 * KiB)
        finally:
            token.run_sync_soon(file.close)

    def read(self, path: str) -> bytes:
        if self._local:
            with open_local(self._local + path) as stream, _os_errors(self._local + path):
                return stream.read()
        return self._runtime.run(partial(self._fetch, path))

    def read_many(self, paths: Iterable[str]) -> Generator[bytes | str]:
        """The contents of files that `walk` found, in order, prefetched if they are in a store.

        A large local file is given as its path, so that it need not be held in memory.
        """
        if self._local:
            yield from (_read_if_small(self._local + path) for path in paths)
            return
        ahead: deque[Future[bytes]] = deque()
        held = 0
        try:
            for path in paths:
                held += self._infos[path].size
                while ahead and (len(ahead) >= _PREFETCH_FILES or held > _PREFETCH_BYTES):
                    yield ahead[0].result()
                    held -= len(ahead.popleft().result())
                ahead.append(self._runtime.submit(partial(self._fetch, path)))
            while ahead:
                yield ahead[0].result()
                ahead.popleft()
        finally:
            for future in ahead:
                future.cancel()

    def link(self, path: str) -> Link:
        """A link to a file that `walk` found."""
        url = self.locate(path)
        if self._local:
            with _os_errors(url):
                return Link(url, 0, os.stat(url).st_size)
        if scheme_of(url) == "hf":  # A branch moves on, so the link names the commit instead.
            repository, rest = split_repository(url)
            url = f"{repository.partition('@')[0]}@{self._infos[path].generation}{rest}"
        elif scheme_of(url) in ("http", "https"):
            url = self._folder.locate(quote(self._prefix + path))
        return Link(url, 0, self._infos[path].size)

    async def _file(self, path: str) -> File:
        if info := self._infos.get(path):
            return self._folder.bucket.file(self._prefix + path, info)
        if (file := await self._folder.file(self._prefix + path)) is None:
            raise NotFound(f"{self.locate(path)}: no such object")
        return file

    async def _fetch(self, path: str) -> bytes:
        file = await self._file(path)
        if file.size > limits.VALUE_BYTES:
            raise TooLarge(
                f"{file.name}: over the limit of {limits.human_size(limits.VALUE_BYTES)} "
                "for a file from a store; use --link, or build from a mount of the store"
            )
        with closing(await file.open()) as opened:
            return bytes(await opened.read(0, file.size))


class SourceFile(NamedTuple):
    root: SourceFolder
    path: str

    @property
    def name(self) -> str:
        return self.root.locate(self.path)

    def open(self) -> AbstractContextManager[BinaryIO]:
        return self.root.open(self.path)

    def resolve(self, written: str) -> str:
        """The path for a name `written` in this file. It may not lead out of the source."""
        relative = written.replace("\\", "/")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), relative))
        if path.partition("/")[0] in ("", "..") or "://" in relative or relative[1:3] == ":/":
            raise BadRequest(f"{written!r} is not a relative path within {self.root.locate()}")
        return path


def open_local(path: str) -> BinaryIO:
    with _os_errors(path):
        return open(path, "rb")


def _walk_local(root: str) -> Iterator[str]:
    pending: list[tuple[str, tuple[object, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        with _os_errors((root + prefix).rstrip("/")):
            status = os.stat(root + prefix)
            if (identity := (status.st_dev, status.st_ino)) in ancestors:
                continue  # This is a link to a folder above, whose files are listed anyway.
            for entry in list(os.scandir(root + prefix)):
                if _is_junk(entry.name):
                    continue
                if entry.is_dir():
                    pending.append((f"{prefix}{entry.name}/", (*ancestors, identity)))
                elif entry.is_file() or not os.path.exists(entry):  # A broken link is reported.
                    yield prefix + entry.name


def _read_if_small(path: str) -> bytes | str:
    with _os_errors(path):
        descriptor = os.open(path, os.O_RDONLY)  # This takes half the system calls of `open`.
        try:
            size = os.fstat(descriptor).st_size
            data = os.read(descriptor, size + 1) if size <= _SMALL_FILE_BYTES else b""
        finally:
            os.close(descriptor)
    return data if len(data) == size else path


@contextmanager
def _os_errors(path: str) -> Iterator[None]:
    """Raises an OSError again as the matching error of ours."""
    try:
        yield
    except FileNotFoundError as error:
        cause = "a link that leads nowhere" if os.path.islink(path) else error.strerror
        raise NotFound(f"{path}: {cause}") from error
    except OSError as error:
        kind = Denied if isinstance(error, PermissionError) else StoreFailed
        raise kind(f"{path}: {error.strerror}") from error
