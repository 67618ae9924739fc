"""The handlers that change names and attributes. The kernel holds the folders' locks meanwhile."""

import errno
import os
import stat
import time
from contextlib import AsyncExitStack, aclosing, closing
from typing import NoReturn

import pyfuse3
import trio
from pyfuse3 import FileHandleT, FileNameT, FlagT, InodeT, ModeT, RequestContext

from arrayfs.core.api.arrays.creation import check_vacant
from arrayfs.core.base.errors import CannotMove, Exists, NotEmpty, NotFound, ReadOnly, Unsupported
from arrayfs.core.namespace.inside import DerivedNode
from arrayfs.core.namespace.nodes import Directory, FileNode
from arrayfs.core.namespace.plain import ObjectNode, PlainDirectory
from arrayfs.core.stores.backend import Condition
from arrayfs.fusefs.inodes import Inode, path_in
from arrayfs.fusefs.operations import decode_name
from arrayfs.fusefs.writing.buffer_factory import plain_key, read_only_error, stored
from arrayfs.fusefs.writing.files import FileWrites
from arrayfs.fusefs.writing.inodes import AttributeOverride, NewArray, buffer_of
from arrayfs.fusefs.writing.object_buffer import ObjectBuffer
from arrayfs.fusefs.writing.write_buffer import BufferNode

_Attributes = pyfuse3.EntryAttributes
_TEMPORARY_SUFFIXES = (".partial", ".tmp")
_NOW_NS = 2 * 10**9


class WritableOperations(FileWrites):
    async def mkdir(
        self, parent_inode: InodeT, name: FileNameT, mode: ModeT, ctx: RequestContext
    ) -> _Attributes:
        parent, text = self._inode(parent_inode), decode_name(name)
        with self._as_errno(path_in(parent, text)):
            key = await plain_key(self._table, parent, text)
            node: Directory
            if text.endswith("@"):
                node = NewArray(self._bucket.folder("", 0).fresh().child(key[:-1]))
                if await stored(self._bucket, key[:-1] or key):
                    raise Exists(f"{node.folder.locate()}: it is a file")
                await check_vacant(node.folder)
                self._table.new_arrays[key] = node
            else:
                try:
                    await self._bucket.store.make_folder(key)
                finally:
                    self._bucket.note_change(key + "/")
                expires = trio.current_time() + self._bucket.ttl
                node = PlainDirectory(self._table.tree, key + "/", expires)
            self._failures.unresolved.pop(key, None)
            return self._entry(self._table.add(parent, text, node))

    async def rmdir(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        parent, text = self._inode(parent_inode), decode_name(name)
        with self._as_errno(path_in(parent, text)):
            key = await plain_key(self._table, parent, text)
            if isinstance(await self._table.find(parent, text), NewArray):
                del self._table.new_arrays[key]
            else:
                await self._check_plain(parent, text)
                await self._check_empty(key)
                try:
                    await self._bucket.store.remove_folder(key)
                finally:
                    self._bucket.note_change(key + "/")
            self._removed(parent, text)

    async def unlink(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        parent, text = self._inode(parent_inode), decode_name(name)
        with self._as_errno(path_in(parent, text)):
            key = await plain_key(self._table, parent, text)
            async with AsyncExitStack() as stack:
                buffers = await self._lock_buffers(stack, key)
                for buffer in buffers:
                    await buffer.download()
                await self._bucket.delete(key)
                for buffer in buffers:
                    buffer.unlinked = True
            self._removed(parent, text)

    async def rename(
        self,
        parent_inode_old: InodeT,
        name_old: FileNameT,
        parent_inode_new: InodeT,
        name_new: FileNameT,
        flags: FlagT,
        ctx: RequestContext,
    ) -> None:
        source, old_name = self._inode(parent_inode_old), decode_name(name_old)
        target, name = self._inode(parent_inode_new), decode_name(name_new)
        with self._as_errno(path_in(source, old_name)):
            if flags & ~pyfuse3.RENAME_NOREPLACE:
                raise pyfuse3.FUSEError(errno.EINVAL)
            old = await plain_key(self._table, source, old_name)
            key = await plain_key(self._table, target, name)
            inode = self._table.known(source, old_name) or self._table.assign(
                source, old_name, await self._table.find(source, old_name)
            )
            override = self._overrides.of(inode)
            if isinstance(inode.node, FileNode):
                await self._move_file(inode, key, Condition.ABSENT if flags else Condition.ANY)
            else:
                await self._check_plain(source, old_name)
                await self._move_folder(inode, old, key)
            self._removed(source, old_name)
            self._table.rename(inode, target, name)
            self._failures.forget(key)
            if override:
                self._overrides.attach(inode, override)
            if not buffer_of(inode):
                await self._reopen_readers(inode)
            if not isinstance(inode.node, FileNode):
                await self._follow_move(inode)

    async def _move_file(self, inode: Inode, key: str, replaces: Condition) -> None:
        old = inode.path
        async with AsyncExitStack() as stack:
            locked = await self._lock_buffers(stack, old, key)
            replaced = [each for each in locked if each.key == key]
            for other in replaced:
                await other.download()
            buffer = buffer_of(inode)
            if isinstance(buffer, ObjectBuffer):
                await buffer.move(key, replaces)
            elif info := await stored(self._bucket, old):
                moved_info = await self._bucket.move(old, info, key, replaces=replaces)
                known = inode.node
                if not (isinstance(known, ObjectNode) and known.info.generation == info.generation):
                    inode.outdated = True
                inode.node = self._table.stored_node(key, moved_info)
            else:
                self._bucket.forget(old)
                raise NotFound(f"{self._bucket.store.locate(old)}: no such object")
            for other in replaced:
                other.unlinked = True

    async def _move_folder(self, inode: Inode, old: str, key: str) -> None:
        if self._bucket.store.backend.remote:
            raise CannotMove(
                f"{self._bucket.store.locate(old)}: an object store cannot rename a folder; "
                "mv copies it instead"
            )
        await self._check_empty(key)
        async with AsyncExitStack() as stack:
            keys = [buffer.key for buffer in self._table.open_below(old)]
            buffers = await self._lock_buffers(stack, *keys)
            try:
                await self._bucket.store.move_folder(old, key)
            finally:
                for each in old, key:
                    self._bucket.drop(each)
                    self._bucket.note_change(each + "/")
            for buffer in buffers:
                buffer.rekey(key + buffer.key[len(old) :])
        inode.node = None

    async def _follow_move(self, folder: Inode) -> None:
        """The kernel has kept the inodes below a renamed folder, and their nodes hold keys."""
        files = []
        for inode in self._table.below(folder):
            if isinstance(node := inode.node, ObjectNode):
                inode.node = ObjectNode(self._bucket, inode.path, node.info, node.expires)
                files.append(inode)
            elif isinstance(node, DerivedNode):
                node.expire()
            elif not isinstance(node, FileNode):
                inode.node = None
        for inode in files:
            await self._reopen_readers(inode)

    async def link(
        self, inode: InodeT, new_parent_inode: InodeT, new_name: FileNameT, ctx: RequestContext
    ) -> _Attributes:
        """Copy a temporary file, since some libraries link one to rename it without overwriting."""
        found = self._inode(inode)
        parent, name = self._inode(new_parent_inode), decode_name(new_name)
        with self._as_errno(path_in(parent, name)):
            key, buffer = await plain_key(self._table, parent, name), buffer_of(found)
            if not found.name.endswith(_TEMPORARY_SUFFIXES):
                self._refuse(key, "hard links")
            if buffer:
                await self._committer.commit(found, buffer)
            if not (info := await stored(self._bucket, found.path)):
                raise NotFound(f"{self._bucket.store.locate(found.path)}: no such object")
            copy = ObjectBuffer(self._bucket, found.path, info, self._table.spool_dir)
            with closing(await copy.open()):
                info = await copy.store_as(key, Condition.ABSENT)
            return self._entry(self._table.add(parent, name, self._table.stored_node(key, info)))

    async def symlink(
        self, parent_inode: InodeT, name: FileNameT, target: FileNameT, ctx: RequestContext
    ) -> _Attributes:
        self._refuse(path_in(self._inode(parent_inode), decode_name(name)), "symbolic links")

    async def mknod(
        self, parent_inode: InodeT, name: FileNameT, mode: ModeT, rdev: int, ctx: RequestContext
    ) -> _Attributes:
        self._refuse(path_in(self._inode(parent_inode), decode_name(name)), "special files")

    async def setattr(
        self,
        inode: InodeT,
        attr: _Attributes,
        fields: pyfuse3.SetattrFields,
        fh: FileHandleT | None,
        ctx: RequestContext,
    ) -> _Attributes:
        found = self._inode(inode)
        with self._as_errno(found.path):
            now = self._attributes(found)
            if (fields.update_uid and attr.st_uid != now.st_uid) or (
                fields.update_gid and attr.st_gid != now.st_gid
            ):
                self._refuse(found.path, "owners")
            if fields.update_size:
                await self._truncate(found, attr.st_size, fh, ctx.pid)
            mode = attr.st_mode & 0o777 & ~self._owner.umask
            if fields.update_mode and mode != stat.S_IMODE(now.st_mode):
                self._override(found, "modes").mode = mode
            if fields.update_mtime and not fields.update_size:
                self._set_time(found, attr.st_mtime_ns)
            return await self.getattr(inode, ctx)

    async def _truncate(self, inode: Inode, size: int, fh: int | None, pid: int) -> None:
        if fh in self._writers:
            await self._writers[fh].buffer.resize(size)
            return
        if not isinstance(inode.node, ObjectNode | BufferNode):
            raise ReadOnly(f"{self._bucket.store.locate(inode.path)}: it cannot be truncated")
        handle = (await self._open_writer(inode, os.O_WRONLY, pid)).fh
        try:
            buffer = self._writers[handle].buffer
            await buffer.resize(size)
            await self._committer.commit(inode, buffer)
        finally:
            await self.release(handle)

    def _set_time(self, inode: Inode, mtime_ns: int) -> None:
        buffer = buffer_of(inode)
        if isinstance(buffer, ObjectBuffer) and abs(mtime_ns - time.time_ns()) < _NOW_NS:
            buffer.touch()  # The only way to give an object the current time is to store it again.
        self._override(inode, "times").mtime_ns = mtime_ns

    def _override(self, inode: Inode, what: str) -> AttributeOverride:
        """Accept a mode or time for a file just written, since programs fail if that is refused."""
        if override := self._overrides.of(inode):
            return override
        buffer = buffer_of(inode)
        written = buffer and (buffer.dirty or buffer.was_stored)
        if isinstance(inode.node, FileNode) and not written:
            self._refuse(inode.path, what)
        return self._overrides.attach(inode)

    def _refuse(self, path: str, what: str) -> NoReturn:
        with self._as_errno(path):
            raise Unsupported(f"{self._bucket.store.locate(path)}: a store keeps no {what}")

    async def _lock_buffers(self, stack: AsyncExitStack, *keys: str) -> list[ObjectBuffer]:
        """Lock the buffers of `keys`, so that none commits until `stack` is closed."""
        buffers = self._table.open_objects(set(keys).__contains__)
        for buffer in sorted(buffers, key=id):
            await stack.enter_async_context(buffer.lock)
        return buffers

    async def _check_plain(self, parent: Inode, name: str) -> None:
        if not isinstance(await self._table.find(parent, name), PlainDirectory):
            raise read_only_error(self._bucket, path_in(parent, name))

    async def _check_empty(self, key: str) -> None:
        async with aclosing(self._bucket.folder(key + "/", 0).fresh().entries()) as entries:
            if await anext(entries, None) or self._table.open_below(key):
                raise NotEmpty(f"{self._bucket.store.locate(key)}: the folder is not empty")

    def _removed(self, parent: Inode, name: str) -> None:
        path = path_in(parent, name)
        if inode := self._table.known(parent, name):
            self._table.forget_name(inode)
        self._table.note_removal(path)
        self._overrides.drop(path)
        self._failures.unresolved.pop(path, None)
