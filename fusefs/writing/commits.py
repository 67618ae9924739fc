"""Storing drafts, and taking from the kernel what they have replaced."""

from collections.abc import Container
from contextlib import suppress

import pyfuse3
import trio

from arrayfs.core.base.names import lies_in
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.bucket import Bucket
from arrayfs.core.namespace.refreshing import depends_on, stored_key
from arrayfs.fusefs.evictions import Evictions
from arrayfs.fusefs.failures import Failures
from arrayfs.fusefs.inodes import Inode
from arrayfs.fusefs.writing.draft import Draft
from arrayfs.fusefs.writing.object_draft import ObjectDraft
from arrayfs.fusefs.writing.stamps import Stamps
from arrayfs.fusefs.writing.table import WritableInodes, draft_of
from arrayfs.fusefs.writing.whole_draft import CreatingDraft, WholeDraft

_FINISHED_AT_ONCE = 8
_EVICTION_SECONDS = 1  # The kernel may be waiting for the very request that asks it to forget.


class Commits:
    """A failure is recorded for `why`, and raised as a FUSEError."""

    def __init__(
        self,
        bucket: Bucket,
        table: WritableInodes,
        stamps: Stamps,
        failures: Failures,
        evictions: Evictions,
    ) -> None:
        self._bucket = bucket
        self._table = table
        self._stamps = stamps
        self._failures = failures
        self._evictions = evictions
        self.releasing: dict[trio.Event, list[str]] = {}
        """The paths of the arrays that a `release` is storing."""

    async def commit(self, inode: Inode, draft: Draft) -> None:
        try:
            if await draft.commit():
                self._failures.forget(inode.path)
                await self._announce(inode, draft)
        except Exception as error:
            refusal = self.unsaved(inode, error)
            if isinstance(draft, ObjectDraft) and draft.beaten:
                await self.retire([inode])
            raise refusal from None

    async def store_zeros(self, inode: Inode, draft: WholeDraft) -> None:
        try:
            await draft.store_zeros()
        except Exception as error:
            raise self.unsaved(inode, error) from None
        self._failures.forget(inode.path)
        await self._announce(inode, draft)

    async def leave(self, inode: Inode, draft: Draft) -> None:
        # Mapped pages can come after the last flush. A failure that `close` has reported stands.
        if draft.untried and (draft.writers == 1 or not draft.unfinished):
            done = trio.Event()
            if not isinstance(draft, ObjectDraft):
                self.releasing[done] = inode.path.split("/")
            try:
                with suppress(pyfuse3.FUSEError):
                    await self.commit(inode, draft)
            finally:
                self.releasing.pop(done, None)
                done.set()
        draft.writers -= 1
        if draft.writers:
            return
        self._table.drafts.pop(inode).close()
        if isinstance(draft, ObjectDraft) and draft.unlinked:
            return
        if isinstance(draft, ObjectDraft) and draft.base and not draft.dirty:
            stamp = self._stamps.of(inode)
            inode.node = self._table.stored_node(draft.key, draft.base)
            if stamp or draft.was_stored:
                self._stamps.attach(inode, stamp)
        else:
            if isinstance(draft, ObjectDraft):
                self._bucket.forget(draft.key)
            inode.outdated = True
            self._table.unname(inode)

    async def wait_for(self, path: str) -> None:
        """`munmap` does not wait for its pages to be stored, so the next open must."""
        for done, names in list(self.releasing.items()):
            if depends_on(path, names):
                await done.wait()

    async def finish(self, held: Container[Draft], seconds: float) -> None:
        """Store the drafts that are not `held` open and were never tried."""

        async def store(inode: Inode) -> None:
            draft = self._table.drafts[inode]
            if draft.untried and draft not in held:
                try:
                    await draft.commit()
                except Exception as error:
                    self.unsaved(inode, error)

        with trio.move_on_after(seconds):
            await for_each(store, list(self._table.drafts), _FINISHED_AT_ONCE)

    async def retire(self, inodes: list[Inode]) -> None:
        """Have their names looked up anew."""
        for inode in inodes:
            inode.outdated = True
            self._table.unname(inode)
        await self._evict(inodes)

    def unsaved(self, inode: Inode, error: Exception) -> pyfuse3.FUSEError:
        return pyfuse3.FUSEError(self._failures.record_unsaved(inode.path, error).errno)

    async def _announce(self, inode: Inode, draft: Draft) -> None:
        """Take from the kernel the names of what `draft` has replaced."""
        assert inode.parent
        if isinstance(draft, ObjectDraft):
            other = self._table.known(inode.parent, inode.name)
            if other and not draft.unlinked and not draft_of(other):
                await self.retire([other])
            return
        key = stored_key(inode.path.split("/"))[0]
        if isinstance(draft, CreatingDraft):
            self._table.new_arrays.pop(inode.parent.path, None)
        if self._table.known_at(key):
            found = self._table.expire(lambda path: lies_in(path, key))
            await self._evict([each for each in found if each.node])

    async def _evict(self, inodes: list[Inode]) -> None:
        if inodes:
            with trio.move_on_after(_EVICTION_SECONDS):
                await self._evictions.now(inodes)
