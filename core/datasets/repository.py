"""A dataset's catalogue: finding and loading versions, and tagging and removing them."""

import posixpath
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import (
    BadRequest,
    Changed,
    Damaged,
    Denied,
    NotFound,
    TooLarge,
    Uncertain,
    brief,
    naming,
)
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.btree import BTree
from arrayfs.core.datasets.cells import Cells, pack_key, unpack_key, unpack_row
from arrayfs.core.datasets.documents import (
    CATALOGUE,
    LATEST,
    Catalogue,
    Manifest,
    VersionEntry,
    check_tag,
    manifest_name,
    timestamp,
)
from arrayfs.core.datasets.values import Key
from arrayfs.core.datasets.volumes import TABLE, digest_of
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.records.dataset import Column
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.stores.backend import Condition, Expected

T = TypeVar("T")

_ATTEMPTS = 100
_NUMERIC = {"int", "float", "bool", "array", "msgpack"}


@dataclass(frozen=True)
class Version:
    folder: Folder
    entry: VersionEntry
    manifest: Manifest
    is_latest: bool = False

    @property
    def table(self) -> BTree:
        return BTree(self.folder, TABLE, self.manifest.table)

    @property
    def columns(self) -> dict[str, Column]:
        """The columns of the version. If rows disagree on a type, it lists the alternatives."""
        columns = {}
        for name, counts in self.manifest.columns.items():
            types = sorted(counts.keys() - {"null", "[]"}) or ["msgpack"]
            is_sequence = all(each.endswith("[]") for each in types)
            joined = "|".join(each.removesuffix("[]") if is_sequence else each for each in types)
            columns[name] = Column(joined, is_sequence, set(types) <= _NUMERIC)
        return columns

    async def rows(
        self, positions: Sequence[int], context: ReadContext = FOREGROUND
    ) -> list[tuple[Key, Cells]]:
        """The keys and rows at `positions`. No value is fetched from a volume."""
        entries = await self.table.at(positions, context)
        with naming(self.folder.locate(TABLE)):
            return [(unpack_key(key), unpack_row(row)) for key, row in entries]

    async def position(self, key: Key) -> int | None:
        """The number of the record that has `key`."""
        table, packed = self.table, pack_key(key)
        return await table.rank(packed) if await table.find([packed]) else None

    def summary(self) -> dict[str, Any]:
        entry, facts = self.entry, vars(self.manifest)
        return {
            "version": entry.name,
            "id": entry.id,
            "tags": [LATEST] * self.is_latest + entry.tags,
            "removed": entry.removed,
            "rows": self.manifest.rows,
        } | {name: fact for name, fact in facts.items() if name not in ("table", "columns", "info")}


class Repository:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = folder.locate()

    async def stored_catalogue(self, *, fresh: bool = False) -> tuple[Catalogue, Expected]:
        """The catalogue, empty if there is none, and the condition under which to replace it."""
        folder = self.folder.fresh() if fresh else self.folder
        fetched = await folder.read(CATALOGUE, limit=limits.METADATA_BYTES)
        if fetched is None:
            return Catalogue(), Condition.ABSENT
        with naming(folder.locate(CATALOGUE)):
            return Catalogue.parse(fetched.data), fetched.info

    async def catalogue(self, *, fresh: bool = False) -> Catalogue:
        catalogue, stored = await self.stored_catalogue(fresh=fresh)
        if stored is Condition.ABSENT:
            raise NotFound(f"{self.name}: no versioned dataset is there")
        return catalogue

    async def version(self, name: str = LATEST, *, fresh: bool = False) -> Version:
        return await self.find(name, await self.catalogue(fresh=fresh))

    async def find(self, name: str, catalogue: Catalogue) -> Version:
        with self.named():
            entry = catalogue.find(name)
        return await self.load(entry, catalogue)

    async def history(self, *, removed_too: bool = False) -> list[Version]:
        """The versions, newest first."""
        catalogue = await self.catalogue()
        wanted = catalogue.versions if removed_too else catalogue.live
        return await gather(lambda entry: self.load(entry, catalogue), wanted[::-1])

    async def load(self, entry: VersionEntry, catalogue: Catalogue) -> Version:
        data = await self.manifest_bytes(entry)
        with naming(self.folder.locate(manifest_name(entry.id))):
            return Version(self.folder, entry, Manifest.parse(data), entry is catalogue.latest)

    async def manifest_bytes(self, entry: VersionEntry) -> bytes:
        name, limit = manifest_name(entry.id), limits.METADATA_BYTES
        fetched = await self.folder.read(name, limit=limit)
        if fetched is None or digest_of(fetched.data).hex() != entry.id:
            problem = "does not match the hash that names it" if fetched else "is missing"
            raise Damaged(f"{self.folder.locate(name)}: the manifest of {entry.name} {problem}")
        return bytes(fetched.data)

    async def change(self, edit: Callable[[Catalogue], Awaitable[T]]) -> T:
        """Apply `edit` by one conditional write.

        `edit` is called again if another writer came first, or if a reply was lost, and must then
        notice what it has already done.
        """
        for attempt in range(_ATTEMPTS):
            catalogue, stored = await self.stored_catalogue(fresh=True)
            before = catalogue.dump()
            result = await edit(catalogue)
            if (after := catalogue.dump()) == before:
                return result
            try:
                await self.folder.write(CATALOGUE, after, replaces=stored)
            except (Changed, Uncertain):
                await trio.sleep(random.uniform(0, min(2, 0.01 * 2**attempt)))
            else:
                return result
        raise Changed(f"{self.name}: other writers came first {_ATTEMPTS} times in a row")

    async def tag(self, name: str, tags: Sequence[str], *, force: bool = False) -> VersionEntry:
        for tag in tags:
            check_tag(tag)

        def add(catalogue: Catalogue, version: VersionEntry) -> None:
            for tag in tags:
                if not force:
                    catalogue.check_free(tag, version.id)
                catalogue.put_tag(tag, version)

        return (await self._change_versions(lambda known: [known.find(name)], add))[0]

    async def untag(self, tags: Sequence[str], name: str | None = None) -> list[VersionEntry]:
        """Removes `tags`. If a version is named, they must all be on it."""

        def choose(catalogue: Catalogue) -> list[VersionEntry]:
            for tag in tags:
                if not catalogue.tagged(tag):
                    raise NotFound(f"it has no tag {brief(tag)} that could be removed")
                if name and catalogue.tagged(tag) is not catalogue.find(name, removed_too=True):
                    raise BadRequest(f"the tag {tag} is not on {name}")
            return [each for each in catalogue.versions if set(tags) & set(each.tags)]

        def drop(_: Catalogue, version: VersionEntry) -> None:
            version.tags = [tag for tag in version.tags if tag not in tags]

        return await self._change_versions(choose, drop)

    async def remove(self, name: str | None, *, for_good: bool = False) -> list[VersionEntry]:
        """Removes a version, or all if `name` is None. Their data stays until `gc`."""

        def choose(catalogue: Catalogue) -> list[VersionEntry]:
            if name is None:
                return catalogue.versions if for_good else catalogue.live
            return [catalogue.find(name, removed_too=for_good)]

        def remove(catalogue: Catalogue, version: VersionEntry) -> None:
            version.removed = version.removed or timestamp()
            if for_good:
                catalogue.versions.remove(version)

        return await self._change_versions(choose, remove, may_be_gone=True)

    async def recover(self, name: str | None) -> list[VersionEntry]:
        """Restores a removed version, or all of them if `name` is None."""

        def choose(catalogue: Catalogue) -> list[VersionEntry]:
            named = catalogue.versions if name is None else [catalogue.find(name, removed_too=True)]
            if not (removed := [version for version in named if version.removed]):
                raise BadRequest(f"{name} is not removed" if name else "nothing can be recovered")
            return removed

        return await self._change_versions(choose, lambda _, each: setattr(each, "removed", None))

    async def _change_versions(
        self,
        choose: Callable[[Catalogue], list[VersionEntry]],
        apply: Callable[[Catalogue, VersionEntry], None],
        may_be_gone: bool = False,
    ) -> list[VersionEntry]:
        """Chooses the versions only once, so that a retry cannot take another for `latest`."""
        first = await self.catalogue(fresh=True)
        with self.named():
            chosen = choose(first)

        async def edit(catalogue: Catalogue) -> list[VersionEntry]:
            present = {version.id: version for version in catalogue.versions}
            with self.named():
                for version in chosen:
                    if version.id in present:
                        apply(catalogue, present[version.id])
                    elif not may_be_gone:
                        raise NotFound(f"{version.name} has just been removed for good")
            return [present.get(version.id, version) for version in chosen]

        return await self.change(edit)

    def check_tags_free(self, catalogue: Catalogue, tags: Sequence[str], id: str = "") -> None:
        """Raises if one of `tags` is on a live version other than the one with that `id`."""
        with self.named():
            for tag in tags:
                catalogue.check_free(tag, id)

    @contextmanager
    def named(self) -> Iterator[None]:
        try:
            yield
        except (NotFound, BadRequest) as error:
            raise type(error)(f"{self.name}: {error}") from error


async def datasets_in(folder: Folder) -> list[dict[str, Any]]:
    """Describes each dataset in `folder`, or the folder if it is one. Bad ones have an `error`."""
    if await folder.has(CATALOGUE):
        candidates = [folder]
    else:
        async with aclosing(folder.entries()) as entries:
            candidates = [folder.child(entry.name) async for entry in entries if not entry.info]
    return [each for each in await gather(_describe, candidates) if each]


async def _describe(folder: Folder) -> dict[str, Any] | None:
    repository = Repository(folder)
    facts: dict[str, Any] = {
        "name": posixpath.basename(repository.name),
        "dataset": repository.name,
    }
    facts |= {"versions": 0, "removed": 0, "latest": None}
    try:
        catalogue = await repository.catalogue()
        live = len(catalogue.live)
        facts |= {"versions": live, "removed": len(catalogue.versions) - live}
        if catalogue.latest:
            facts["latest"] = (await repository.load(catalogue.latest, catalogue)).summary()
    except (NotFound, Denied):
        return None
    except (Damaged, TooLarge) as error:
        facts["error"] = str(error)
    return facts if facts["versions"] or facts["removed"] or "error" in facts else None
