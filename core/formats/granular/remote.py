"""Granular datasets in a bucket: a shard is written in a local folder, whose files are uploaded.

They go up in an order that leaves, at every moment, a state that a killed local writer could have
left: bags before the indexes that point into them. Each upload is conditional on what we last saw.

Only one of two writers can add records. Each step uploads one file first, and the other writer
fails on that file. A writer that resumes an unfinished upload first fences off its old writer.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import trio

from arrayfs.core.base.errors import BadRequest, Changed, Damaged, NotFound
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.formats.bag.bag import ENTRY
from arrayfs.core.formats.granular.dataset import REFS, SHARD_NAME, SPEC, Granular
from arrayfs.core.formats.granular.writing import Shard, check_spec
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.io.folder import read_json
from arrayfs.core.stores.backend import Condition, ObjectInfo, check_expected
from arrayfs.core.stores.uploads import FileUpload

Run: TypeAlias = Callable[[Callable[[], Awaitable[Any]]], Any]
"""Runs async work on the engine's thread, and waits for its result."""

_FILES_AT_ONCE = 16
_STEP_BYTES = 4 * MiB


class RemoteShards:
    """The folder of a dataset in a bucket, with the interface of `LocalShards`."""

    def __init__(self, folder: BucketFolder, spec: Mapping[str, str], run: Run) -> None:
        self.name = folder.locate()
        self._folder = folder
        self._spec = spec
        self._run = run

    def has_spec(self) -> bool:
        return bool(self._run(partial(self._folder.has, SPEC)))

    def has_shards(self) -> bool:
        async def look() -> bool:
            async with aclosing(self._folder.entries()) as entries:
                async for entry in entries:
                    if not entry.info and SHARD_NAME.fullmatch(entry.name):
                        return True
            return False

        return bool(self._run(look))

    def has_shard(self, name: str) -> bool:
        return bool(self._run(self._folder.child(name).exists))

    def open(self, name: str, *, lazily: bool = False) -> "RemoteShard":
        shard = RemoteShard(self._folder.child(name), self._spec, self._run)
        if not (lazily and self._run(shard.count_if_finished)):
            shard.begin()
        return shard


class RemoteShard:
    """A `Shard` in a temporary folder, whose files are mirrored to and from the bucket."""

    def __init__(self, folder: BucketFolder, spec: Mapping[str, str], run: Run) -> None:
        self.length = 0
        self._spec = spec
        self._run = run
        self._folder = folder
        keys = list(dict.fromkeys([*spec, REFS]))
        self._bags = [f"{key}.bag" for key in keys]
        self._indexes = [f"{key}.idx" for key in keys if key != REFS]
        self._last_index = f"{REFS}.idx"
        self._names = [SPEC, *self._bags, *self._indexes, self._last_index]
        self._stored: dict[str, ObjectInfo] = {}
        self._synced_sizes: dict[str, int] = {}
        """The size of each local file when it last matched the bucket. Files only grow."""
        self._local: Shard | None = None

    async def count_if_finished(self) -> bool:
        """Sets `length` and returns True if the shard is complete, so it need not be downloaded."""
        folder = self._folder.fresh()
        if (found := await read_json(folder, SPEC)) is None:
            return False
        check_spec(folder.locate(SPEC), found, self._spec)
        with suppress(Damaged):
            if dataset := await Granular.open(folder):
                await dataset.check()
                self.length = dataset.length
                return not dataset.warnings
        return False

    def begin(self) -> None:
        if self._local:
            return
        self._staging = Path(tempfile.mkdtemp(prefix="arrayfs-shard-"))
        self._remove_staging = weakref.finalize(self, _remove, self._staging, os.getpid())
        try:
            self._run(partial(for_each, self._download, self._names, _FILES_AT_ONCE))
            with self._with_bucket_paths():
                self._local = Shard(self._staging, self._spec)
            self.length = self._local.length
            self._run(self._claim)
        except BaseException:
            self.release()
            raise

    def append(self, encoded: Mapping[str, list[bytes]]) -> None:
        assert self._local
        self._local.append(encoded)
        self.length += 1

    def sync(self) -> None:
        if self._local:
            self._run(self._publish)

    def close(self) -> None:
        if not self._local:
            return
        try:
            self._local.close()
            self.sync()
        except Exception as error:
            self._remove_staging.detach()
            error.add_note(f"the records of {self._folder.locate()} are kept in {self._staging}")
            raise
        finally:
            self.release()

    def release(self) -> None:
        local, self._local = self._local, None
        try:
            if local:
                local.release()
        finally:
            self._remove_staging()

    @contextmanager
    def _with_bucket_paths(self) -> Iterator[None]:
        try:
            yield
        except (BadRequest, Damaged) as error:
            sentence = str(error).replace(str(self._staging), self._folder.locate())
            raise type(error)(sentence) from error

    async def _download(self, name: str) -> None:
        if not (info := await self._stat(name)):
            return
        (path := self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        stored = self._folder.bucket.file(self._folder.prefix + name, info)
        with closing(await stored.open()) as file, path.open("wb") as copy:
            for offset in range(0, info.size, _STEP_BYTES):
                await trio.to_thread.run_sync(copy.write, await file.read(offset, _STEP_BYTES))
        self._stored[name], self._synced_sizes[name] = info, info.size

    async def _claim(self) -> None:
        """Store the files that are new, and cut the indexes back to the records that were kept."""
        await self._store(SPEC)
        if any(map(self._is_new, self._stored)):
            await self._fence()
        await self._store_all([name for name in self._bags if name not in self._stored])
        for names in [self._last_index], self._indexes:
            await self._store_all([name for name in names if name not in self._stored])
        for name in self._bags:  # A truncated bag may grow back to its stored size, so mark it.
            if self._is_new(name):
                del self._synced_sizes[name]

    async def _fence(self) -> None:
        """Makes the conditional writes of an earlier writer fail, since we drop its last records.

        Each index gets a random partial entry, which readers ignore, because S3 gives equal bytes
        the same ETag. The indexes that the upload has not reached go first, before any is cut.
        """
        whole, cut = list[str](), list[str]()
        for name in filter(self._stored.__contains__, [*self._indexes, self._last_index]):
            dropped = self._stored[name].size - (self._staging / name).stat().st_size
            (whole if dropped < ENTRY else cut).append(name)

        async def tear(name: str) -> None:
            body = [(self._staging / name).read_bytes(), os.urandom(ENTRY - 1)]
            self._stored[name] = await self._folder.write(name, body, replaces=self._stored[name])
            self._synced_sizes[name] = self._stored[name].size

        for names in whole, cut:
            await for_each(tear, names, _FILES_AT_ONCE)

    async def _publish(self) -> None:
        if not any(map(self._is_new, self._names)):
            return
        for names in self._bags, self._indexes:
            await for_each(self._check_ours, self._names, _FILES_AT_ONCE)
            await self._store_all(names)
        await self._store(self._last_index)

    async def _check_ours(self, name: str) -> None:
        expected = self._stored.get(name, Condition.ABSENT)
        try:
            check_expected(name, await self._stat(name), expected)
        except Changed:
            raise Changed(f"{self._folder.locate()}: another writer has written to it") from None

    async def _store_all(self, names: Sequence[str]) -> None:
        # A failure cancels nothing, so that we know what is stored when we are asked again.
        failures: list[Exception] = []

        async def store(name: str) -> None:
            try:
                await self._store(name)
            except Exception as error:
                failures.append(error)

        names = list(filter(self._is_new, names))
        for name in names[:1]:
            await self._store(name)
        await for_each(store, names[1:], _FILES_AT_ONCE)
        if failures:
            raise failures[0]

    async def _store(self, name: str) -> None:
        if not self._is_new(name):
            return
        if not (path := self._staging / name).exists():
            await self._folder.delete(name, expected=self._stored[name])
            del self._stored[name], self._synced_sizes[name]
            return
        with path.open("rb") as file:
            body, replaces = FileUpload(file.fileno()), self._stored.get(name, Condition.ABSENT)
            self._stored[name] = await self._folder.write(name, body, replaces=replaces)
        self._synced_sizes[name] = body.size

    def _is_new(self, name: str) -> bool:
        path = self._staging / name
        return (path.stat().st_size if path.exists() else None) != self._synced_sizes.get(name)

    async def _stat(self, name: str) -> ObjectInfo | None:
        with suppress(NotFound):
            return await self._folder.bucket.store.stat(self._folder.prefix + name)
        return None


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
