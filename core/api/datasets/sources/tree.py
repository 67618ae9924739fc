"""The files of a source, local or in a store, for code that blocks.

Each is read once, so the caches are passed by. Local files also pass by the engine, since a hop
to its thread costs more than reading a small picture.
"""

import io
import os
import posixpath
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

from arrayfs.core.api import blocking
from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Denied, NotFound, StoreFailed, TooLarge
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.datasets.values import Link
from arrayfs.core.stores.backend import Fetched, ObjectInfo, Span
from arrayfs.core.stores.hub_names import split_repository
from arrayfs.core.stores.sources import Access, local_path, scheme_of
from arrayfs.core.stores.store import Store

_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
_LITTER |= {"$recycle.bin", "system volume information", "__pycache__"}
_BLOCK = 4 * MiB
_BLOCKS_AHEAD = 4
_FILES_AHEAD = 64
_BYTES_AHEAD = 64 * MiB


def is_litter(name: str) -> bool:
    """Whether a system or an editor left it there."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


class Tree(ABC):
    """A folder. Paths are relative to it."""

    @abstractmethod
    def locate(self, path: str = "") -> str: ...

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def walk(self) -> list[str]:
        """Every file at any depth, but for litter."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO: ...

    @abstractmethod
    def link(self, path: str) -> Link: ...

    @abstractmethod
    def contents(self, paths: Iterable[str]) -> Generator[bytes]:
        """Those of whole files, in order."""

    def contents_or_paths(self, paths: Iterable[str]) -> Generator[bytes | str]:
        """Likewise, but a large local file is only named, so that it need not be held whole."""
        return self.contents(paths)


class LocalTree(Tree):
    def __init__(self, root: str) -> None:
        self._root = os.path.join(os.path.abspath(root), "")

    def locate(self, path: str = "") -> str:
        return (self._root + path).rstrip("/") or "/"

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self._root + path)

    def walk(self) -> list[str]:
        paths: list[str] = []
        pending: list[tuple[str, tuple[object, ...]]] = [("", ())]
        while pending:
            prefix, above = pending.pop()
            with _explained(self.locate(prefix)):
                status = os.stat(self._root + prefix)
                if (identity := (status.st_dev, status.st_ino)) in above:
                    continue  # A link back up, to files that are listed anyway.
                for entry in list(os.scandir(self._root + prefix)):
                    if is_litter(entry.name):
                        continue
                    if entry.is_dir():
                        pending.append((f"{prefix}{entry.name}/", (*above, identity)))
                    elif entry.is_file() or not os.path.exists(entry):  # A broken link must show.
                        paths.append(prefix + entry.name)
        return paths

    def open(self, path: str) -> BinaryIO:
        with _explained(self._root + path):
            return open(self._root + path, "rb")

    def link(self, path: str) -> Link:
        with _explained(self._root + path):
            return Link(self._root + path, 0, os.stat(self._root + path).st_size)

    def contents(self, paths: Iterable[str]) -> Generator[bytes]:
        for path in paths:
            with self.open(path) as file, _explained(self._root + path):
                data = file.read()
            yield data

    def contents_or_paths(self, paths: Iterable[str]) -> Generator[bytes | str]:
        for path in paths:
            try:
                descriptor = os.open(self._root + path, os.O_RDONLY)  # Half the calls of `open`.
                try:
                    size = os.fstat(descriptor).st_size
                    data = os.read(descriptor, size + 1) if size <= _BLOCK else b""
                finally:
                    os.close(descriptor)
            except OSError as error:
                raise _explain(error, self._root + path) from error
            yield data if len(data) == size else self._root + path


def _explain(error: OSError, path: str) -> Exception:
    kinds: dict[type, type[Exception]] = {FileNotFoundError: NotFound, PermissionError: Denied}
    broken = isinstance(error, FileNotFoundError) and os.path.islink(path)
    return kinds.get(type(error), StoreFailed)(
        f"{path}: {'a link that leads nowhere' if broken else error.strerror}"
    )


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _explain(error, path) from error


class StoreTree(Tree):
    def __init__(self, source: str, prefix: str, access: Access) -> None:
        async def connect() -> Store:
            store = self._runtime.bucket(source, access).store
            await store.check()
            return store

        self._runtime = blocking.runtime()
        self._store = self._runtime.run(connect)
        self._prefix = prefix and prefix + "/"
        self._known: dict[str, ObjectInfo] = {}

    def locate(self, path: str = "") -> str:
        return self._store.locate((self._prefix + path).rstrip("/"))

    def is_file(self, path: str) -> bool:
        try:
            self._info(path)
        except NotFound:
            return False
        return True

    def walk(self) -> list[str]:
        paths: list[str] = []
        folders = [""]

        async def visit(folder: str) -> None:
            cursor = None
            while True:
                page = await self._store.list(self._prefix + folder, cursor)
                folders.extend(f"{folder}{name}/" for name in page.folders if not is_litter(name))
                for name, info in page.objects.items():
                    if name and not is_litter(name):
                        self._known[folder + name] = info
                        paths.append(folder + name)
                if (cursor := page.cursor) is None:
                    return

        while folders:
            level, folders[:] = folders[:], []
            self._runtime.run(partial(for_each, visit, level, _FILES_AHEAD))
        return paths

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_StoredFile(self, path, self._info(path).size), MiB // 16)

    def link(self, path: str) -> Link:
        info, url = self._info(path), self.locate(path)
        if scheme_of(url) == "hf":  # A branch moves on; the commit that was read does not.
            repository, rest = split_repository(url)
            url = f"{repository.partition('@')[0]}@{info.generation}{rest}"
        elif scheme_of(url) in ("http", "https"):
            url = self._store.locate(quote(self._prefix + path))
        return Link(url, 0, info.size)

    def contents(self, paths: Iterable[str]) -> Generator[bytes]:
        ahead: deque[tuple[Future[Fetched], int]] = deque()
        held = 0
        try:
            for path in paths:
                size = self._info(path).size
                while ahead and (len(ahead) >= _FILES_AHEAD or held + size > _BYTES_AHEAD):
                    yield bytes(ahead[0][0].result().data)
                    held -= ahead.popleft()[1]
                ahead.append((self.fetch(path, Span()), size))
                held += size
            while ahead:
                yield bytes(ahead[0][0].result().data)
                ahead.popleft()
        finally:
            for future, _ in ahead:
                future.cancel()

    def fetch(self, path: str, span: Span) -> Future[Fetched]:
        key, info = self._prefix + path, self._info(path)
        if len(span.within(info.size)) > limits.VALUE_BYTES:
            raise TooLarge(
                f"{self.locate(path)}: over the limit of {limits.human_size(limits.VALUE_BYTES)} "
                "for a file from a store; use --link, or build from a mount of the store"
            )
        read = partial(self._store.read, key, span, pinned=info)
        return self._runtime.submit(read)

    def _info(self, path: str) -> ObjectInfo:
        if path not in self._known:
            self._known[path] = self._runtime.run(partial(self._store.stat, self._prefix + path))
        return self._known[path]


class _StoredFile(io.RawIOBase):
    """Read in blocks, of which the next few are under way. Parquet's columns are read in turns."""

    def __init__(self, tree: StoreTree, path: str, size: int) -> None:
        self._tree, self._path, self._size = tree, path, size
        self._position = 0
        self._blocks: dict[int, Future[Fetched]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, offset = divmod(self._position, _BLOCK)
        in_order = number - 1 in self._blocks
        for each in range(number, number + (_BLOCKS_AHEAD if in_order else 1)):
            if (start := each * _BLOCK) < self._size:
                kept = self._blocks.pop(each, None)
                self._blocks[each] = kept or self._tree.fetch(
                    self._path, Span(start, start + _BLOCK)
                )
        while len(self._blocks) > 4 * _BLOCKS_AHEAD:
            self._blocks.pop(next(iter(self._blocks))).cancel()
        data = memoryview(self._blocks[number].result().data)[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        while self._blocks:
            self._blocks.popitem()[1].cancel()
        super().close()


def open_tree(source: str, prefix: str, access: Access) -> Tree:
    if (root := local_path(source)) is not None:
        return LocalTree(os.path.join(root, prefix))
    return StoreTree(source, prefix, access)


class Stored(NamedTuple):
    """A file in its tree."""

    tree: Tree
    path: str

    @property
    def name(self) -> str:
        return self.tree.locate(self.path)

    def open(self) -> BinaryIO:
        return self.tree.open(self.path)

    def beside(self, written: str) -> str:
        """The path of what this file names. Data may not name what lies outside the source."""
        relative = written.replace("\\", "/")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), relative))
        if path.partition("/")[0] in ("", "..") or "://" in relative or relative[1:3] == ":/":
            raise BadRequest(f"{written!r} is not a relative path within {self.tree.locate()}")
        return path
