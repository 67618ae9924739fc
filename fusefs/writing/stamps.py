"""Modes and times that programs have set. No store keeps them, so they end with the mount."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.namespace.plain import ObjectNode
from arrayfs.fusefs.inodes import Inode

_REMEMBERED = 50_000


@dataclass(slots=True)
class Stamp:
    version: Hashable
    mode: int | None = None
    mtime_ns: int | None = None


class Stamps:
    """One for each file that this mount wrote, and for each folder that was given one."""

    def __init__(self) -> None:
        self._stamps: OrderedDict[str, Stamp] = OrderedDict()

    def of(self, inode: Inode) -> Stamp | None:
        stamp = self._stamps.get(inode.path) if self._stamps else None
        return stamp if stamp and stamp.version == _version(inode) else None

    def attach(self, inode: Inode, stamp: Stamp | None = None) -> Stamp:
        """Make `stamp`, or a blank one, that of what `inode` is now."""
        stamp, path = stamp or Stamp(None), inode.path
        stamp.version = _version(inode)
        self._stamps[path] = stamp
        self._stamps.move_to_end(path)
        if len(self._stamps) > _REMEMBERED:
            self._stamps.popitem(last=False)
        return stamp

    def drop(self, path: str) -> None:
        self._stamps.pop(path, None)


def _version(inode: Inode) -> Hashable:
    if isinstance(inode.node, ObjectNode):
        return inode.node.info.generation
    return inode.number if isinstance(inode.node, FileNode) else None
