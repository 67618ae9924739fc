"""The handlers that write files. A draft is stored at `flush`, since `release` reports nothing."""

import errno
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

import pyfuse3
import trio
from pyfuse3 import FileHandleT, FileNameT, FlagT, InodeT, ModeT, RequestContext

from arrayfs.core.namespace.inside import DerivedNode
from arrayfs.core.namespace.nodes import Directory, FileNode
from arrayfs.core.namespace.plain import ObjectNode, Tree
from arrayfs.fusefs.failures import Failures
from arrayfs.fusefs.inodes import Inode
from arrayfs.fusefs.operations import Operations, Owner, decode_name, path_number
from arrayfs.fusefs.writing.blanks import Blanks
from arrayfs.fusefs.writing.commits import Commits
from arrayfs.fusefs.writing.descriptors import still_writes
from arrayfs.fusefs.writing.draft import Draft, DraftNode
from arrayfs.fusefs.writing.object_draft import ObjectDraft
from arrayfs.fusefs.writing.opening import Outdated, array_of, draft_for, new_draft
from arrayfs.fusefs.writing.stamps import Stamps
from arrayfs.fusefs.writing.table import WritableInodes, draft_of, path_in
from arrayfs.fusefs.writing.whole_draft import CreatingDraft, ReplacingDraft, WholeDraft

log = logging.getLogger(__name__)

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_FINISHING_SECONDS = 3  # After a signal the process has 5, and must still keep what is left.


@dataclass(frozen=True, slots=True)
class _Writer:
    inode: Inode
    draft: Draft
    pid: int
    reads: bool


class FileWrites(Operations):
    """A writer takes over the inode that it opens, unless others have it open.

    It is then told ESTALE, upon which the kernel looks the name up again and gets another inode.
    So readers keep their version, and the pages that the kernel has of it. The kernel tries only
    once more, so whoever is sent back to replace a file or write an array gets an inode of its own.
    """

    def __init__(self, tree: Tree, failures: Failures, owner: Owner, spool_dir: str) -> None:
        super().__init__(tree.root(), failures, owner)
        self._table = WritableInodes(tree, self._root, self.evictions.soon)
        self._inodes = self._table
        self._bucket = tree.bucket
        self._spool_dir = spool_dir
        self._stamps = Stamps()
        self._blanks = Blanks()
        self._commits = Commits(tree.bucket, self._table, self._stamps, failures, self.evictions)
        self._writers: dict[int, _Writer] = {}
        self._opened: dict[int, Inode] = {}
        self._users: Counter[Inode] = Counter()
        self._openings: WeakValueDictionary[Inode, trio.Lock] = WeakValueDictionary()
        self._sent_back: dict[tuple[int, str], bool] = {}
        """By thread and path, whether it is to get an inode of its own."""

    async def lookup(
        self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext
    ) -> pyfuse3.EntryAttributes:
        if not (self._commits.releasing or self._sent_back or self._blanks):
            return await super().lookup(parent_inode, name, ctx)
        parent, text = self._inode(parent_inode), decode_name(name)
        path = path_in(parent, text)
        if blank := self._blanks.take(ctx.pid, path, CreatingDraft):  # Or there is none to open.
            await self._commits.store_zeros(*blank)
        await self._commits.wait_for(path)
        try:
            if not self._sent_back.get((ctx.pid, path)):
                return await super().lookup(parent_inode, name, ctx)
            with self._refusing(path, remember=False):
                inode = self._table.add(parent, text, await self._table.find(parent, text))
        except pyfuse3.FUSEError:
            self._sent_back.pop((ctx.pid, path), None)
            raise
        self._table.unname(inode)
        attributes = self._entry(inode)
        attributes.entry_timeout = 0
        return attributes

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> pyfuse3.EntryAttributes:
        if (found := self._inode(inode)).outdated and not self._users[found]:
            raise pyfuse3.FUSEError(errno.ESTALE)
        return await super().getattr(inode, ctx)

    async def open(self, inode: InodeT, flags: FlagT, ctx: RequestContext) -> pyfuse3.FileInfo:
        found = self._inode(inode)
        if flags & _WRITING:
            blank = self._blanks.take(ctx.pid, found.path, ReplacingDraft)
            if blank and flags & _WRITING == os.O_RDWR:
                await self._commits.store_zeros(*blank)
            with self._refusing(found.path):
                return await self._open_writer(found, flags, ctx.pid)
        if found.outdated or not isinstance(draft_of(found), ObjectDraft | None):
            raise pyfuse3.FUSEError(errno.ESTALE)
        return await self._open_handle(found, flags)

    async def create(
        self, parent_inode: InodeT, name: FileNameT, mode: ModeT, flags: FlagT, ctx: RequestContext
    ) -> tuple[pyfuse3.FileInfo, pyfuse3.EntryAttributes]:
        parent, text = self._inode(parent_inode), decode_name(name)
        with self._refusing(path_in(parent, text)):
            draft = await new_draft(self._table, parent, text, flags, self._spool_dir)
            inode = self._table.add(parent, text, DraftNode(draft))
            return await self._join(inode, draft, flags, ctx.pid), self._entry(inode)

    async def write(self, fh: FileHandleT, off: int, buf: bytes) -> int:
        writer = self._writers[fh]
        try:
            await writer.draft.write(off, buf)
        except Exception as error:
            raise self._commits.unsaved(writer.inode, error) from None
        if stamp := self._stamps.of(writer.inode):
            stamp.mtime_ns = None
        return len(buf)

    async def flush(self, fh: FileHandleT) -> None:
        if not (writer := self._writers.get(fh)) or not writer.draft.dirty:
            return
        inode, draft = writer.inode, writer.draft
        if draft.unfinished:
            if draft.bare and not isinstance(draft, ObjectDraft):
                return
            numbers = inode.number, path_number(inode.path)
            more = await still_writes(writer.pid, inode.name, numbers)
            if more or (more is None and isinstance(draft, ObjectDraft) and draft.base):
                return
            if writer.reads and isinstance(draft, WholeDraft) and draft.is_blank:
                with suppress(pyfuse3.FUSEError):  # For `why`, should it not be opened again.
                    await self._commits.commit(inode, draft)
                self._blanks.add(writer.pid, inode, draft)
                return
        await self._commits.commit(inode, draft)

    async def fsync(self, fh: FileHandleT, datasync: bool) -> None:
        if draft := draft_of(inode := self._opened[fh]):
            await self._commits.commit(inode, draft)

    async def release(self, fh: FileHandleT) -> None:
        try:
            if writer := self._writers.pop(fh, None):
                await self._commits.leave(writer.inode, writer.draft)
        finally:
            self._drop_user(self._opened.pop(fh))
            await super().release(fh)

    async def finish(self, unmounted: bool) -> None:
        """Nobody waits for a `release`: a signal cuts it short, and unmounting drops it."""
        held = set() if unmounted else {writer.draft for writer in self._writers.values()}

        await self._commits.finish(held, math.inf if unmounted else _FINISHING_SECONDS)

    def close(self) -> None:
        for draft in self._table.drafts.values():
            if draft.dirty and not draft.bare:
                fate = draft.keep() if draft.is_whole else "what was written is lost"
                log.error("%s: still open when the mount ended; %s", draft.name, fate)
        super().close()

    async def _open_writer(self, inode: Inode, flags: int, pid: int) -> pyfuse3.FileInfo:
        again = self._sent_back.pop((pid, inode.path), None) is not None
        async with self._openings.setdefault(inode, trio.Lock()):
            try:
                draft = await self._draft_for(inode, flags, again)
            except Outdated:
                self._table.unname(inode)
                if not again:
                    plain = isinstance(inode.node, ObjectNode) or isinstance(
                        draft_of(inode), ObjectDraft
                    )
                    self._sent_back[pid, inode.path] = bool(flags & os.O_TRUNC) or not plain
                raise pyfuse3.FUSEError(errno.ESTALE) from None
            return await self._join(inode, draft, flags, pid)

    async def _draft_for(self, inode: Inode, flags: int, again: bool) -> Draft:
        """A writer who comes `again` cannot be sent back, so it shares the inode if it must."""
        if inode.outdated:
            raise Outdated
        if draft := draft_of(inode):
            # Those who add to a plain file share it. Any other writer's bytes are its own.
            if not again and (flags & os.O_TRUNC or not isinstance(draft, ObjectDraft)):
                raise Outdated
            if flags & os.O_TRUNC:
                await draft.resize(0)
            if draft.writers:
                return draft
        if isinstance(node := inode.node, DerivedNode) and not again:
            await array_of(self._table, inode)
            node.expire()  # What is changed is told from what was read, so that must be current.
            raise Outdated
        if self._users[inode] and not again:
            raise Outdated
        draft = await draft_for(self._table, inode, flags, self._spool_dir)
        if self._users[inode] and not again:
            (await draft.open()).close()
            raise Outdated
        return draft

    async def _join(self, inode: Inode, draft: Draft, flags: int, pid: int) -> pyfuse3.FileInfo:
        draft.writers += 1
        displaced = None
        if draft.writers == 1:
            stamp = self._stamps.of(inode)
            inode.node, inode.rewritten = DraftNode(draft), True
            self._table.drafts[inode] = draft
            await draft.open()  # A `release` that is cut short must leave the spool to `finish`.
            if not isinstance(draft, ObjectDraft):
                self._table.unname(inode)
            elif inode.parent:
                displaced = self._table.known(inode.parent, inode.name)
                self._table.rename(inode, inode.parent, inode.name)
            if stamp:
                self._stamps.attach(inode, stamp).mtime_ns = None if draft.dirty else stamp.mtime_ns
            await self._reopen_readers(inode)
        # It was looked up while the writer's inode had no name, and the kernel would keep it.
        if displaced and displaced is not inode and not draft_of(displaced):
            await self._commits.retire([displaced])
        info = await self._open_handle(inode, flags & ~_WRITING)
        # Without the page cache writes come whole, but a shared mapping needs it.
        direct = flags & os.O_ACCMODE == os.O_WRONLY
        self._writers[info.fh] = _Writer(inode, draft, pid, reads=not direct)
        return pyfuse3.FileInfo(info.fh, direct_io=direct, keep_cache=False)

    async def _open_handle(self, inode: Inode, flags: int) -> pyfuse3.FileInfo:
        self._users[inode] += 1
        try:
            info = await self._open_file(inode, flags)
        except BaseException:
            self._drop_user(inode)
            raise
        self._opened[info.fh] = inode
        if inode.rewritten:
            inode.rewritten = isinstance(inode.node, DraftNode)
            info.keep_cache = False
        return info

    async def _reopen_readers(self, inode: Inode) -> None:
        """Have its open handles read from its present node."""
        if not self._users[inode] or not isinstance(node := inode.node, FileNode):
            return
        for number in [number for number, each in self._opened.items() if each is inode]:
            if number in self._files:
                await self._files[number].switch(inode.path, node)

    def _drop_user(self, inode: Inode) -> None:
        self._users[inode] -= 1
        if not self._users[inode]:
            del self._users[inode]

    @contextmanager
    def _refusing(self, path: str, remember: bool = True) -> Iterator[None]:
        try:
            yield
        except pyfuse3.FUSEError:
            raise
        except Exception as error:
            failure = self._failures.record(path, error, of_file=remember)
            raise pyfuse3.FUSEError(failure.errno) from None

    async def _listed(self, inode: Inode) -> Directory:
        return await self._table.listed(inode)

    def _entry(self, inode: Inode) -> pyfuse3.EntryAttributes:
        attributes, node = super()._entry(inode), inode.node
        # A write makes another version of these at once, with no chance to tell the kernel.
        if isinstance(node, DraftNode) or (isinstance(node, FileNode) and node.derived):
            attributes.entry_timeout = attributes.attr_timeout = 0
        return attributes

    def _attributes(self, inode: Inode) -> pyfuse3.EntryAttributes:
        attributes = super()._attributes(inode)
        if isinstance(inode.node, DraftNode):
            attributes.attr_timeout = 0
        if stamp := self._stamps.of(inode):
            if stamp.mode is not None:
                attributes.st_mode = ModeT(attributes.st_mode & ~0o7777 | stamp.mode)
            if stamp.mtime_ns is not None:
                attributes.st_atime_ns = attributes.st_mtime_ns = stamp.mtime_ns
        return attributes
