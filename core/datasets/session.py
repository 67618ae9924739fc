"""What a build and a copy both do: hold a lease, upload volumes, and publish or clean up."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

import trio

from arrayfs.core.base.errors import BadRequest, Changed, brief
from arrayfs.core.datasets.documents import CATALOGUE, MANIFESTS, Catalogue
from arrayfs.core.datasets.leases import LEASES, WRITER, Lease
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.datasets.scratch import Scratch
from arrayfs.core.datasets.tree import Tree
from arrayfs.core.datasets.volumes import INDEX, SHELVES, VolumeWriter
from arrayfs.core.stores.backend import Condition

T = TypeVar("T")

_CLEANING_SECONDS = 20
_OWN_NAMES = (CATALOGUE, MANIFESTS, LEASES, *SHELVES)


async def check_destination(repository: Repository) -> Catalogue:
    """Refuses a folder that holds something else, as when two arguments are swapped."""
    catalogue, stored = await repository.stored_catalogue(fresh=True)
    if stored is Condition.ABSENT:
        async with aclosing(repository.folder.fresh().entries()) as entries:
            async for entry in entries:
                if entry.name not in _OWN_NAMES and not entry.name.startswith("."):
                    raise BadRequest(
                        f"{repository.name}: it is no versioned dataset, and holds other things, "
                        f"such as {brief(entry.name)}; name a new or an empty folder"
                    )
    return catalogue


class Session:
    """For one task at a time. Always `close` it."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.folder = repository.folder
        self.scratch = Scratch()
        self.writers = {shelf: VolumeWriter(self.folder, shelf) for shelf in SHELVES}
        self._lease: Lease | None = None
        self._start: Catalogue | None = None
        self._may_be_published = False

    async def begin(self) -> Catalogue:
        """The catalogue as it was when the lease was taken. Nothing in it can go meanwhile."""
        if self._start is None:
            if self._lease is None:
                await check_destination(self.repository)
                self._lease = Lease(self.folder, WRITER)
            await self._lease.take()
            await self._lease.wait_for_collectors()
            self._start, _ = await self.repository.stored_catalogue(fresh=True)
        return self._start

    async def publish(self, edit: Callable[[Catalogue], Awaitable[T]]) -> T:
        """As `Repository.change`, adding the remembered values to the index."""
        start = await self.begin()

        async def checked(catalogue: Catalogue) -> T:
            if catalogue.collections != start.collections:
                raise Changed(
                    f"{self.repository.name}: gc took this writer for dead, since it had not been "
                    "heard from, and may have deleted its data; run it again"
                )
            result = await edit(catalogue)
            index = Tree(self.folder, INDEX, catalogue.index)
            catalogue.index = await self.scratch.indexed(index, self.writers[INDEX])
            self._may_be_published = True
            return result

        return await self.repository.change(checked)

    async def close(self) -> None:
        with trio.move_on_after(_CLEANING_SECONDS, shield=True):
            for writer in () if self._may_be_published else self.writers.values():
                await writer.discard()
            if self._lease:
                await self._lease.release()
        self.scratch.close()
