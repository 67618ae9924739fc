"""Modes and times that programs have set. No store keeps them, so they end with the mount."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.namespace.plain import ObjectNode
from arrayfs.fusefs.inodes import Inode

_REMEMBERED = 50_000


@dataclass(slots=True)
class AttributeOverride:
    version: Hashable
    mode: int | None = None
    mtime_ns: int | None = None


class AttributeOverrides:
    """The overrides by path. Each applies only to the version of the file that it was set on."""

    def __init__(self) -> None:
        self._overrides: OrderedDict[str, AttributeOverride] = OrderedDict()

    def of(self, inode: Inode) -> AttributeOverride | None:
        override = self._overrides.get(inode.path) if self._overrides else None
        return override if override and override.version == _version(inode) else None

    def attach(self, inode: Inode, override: AttributeOverride | None = None) -> AttributeOverride:
        """Attach `override`, or an empty one, to the current version of `inode`."""
        override, path = override or AttributeOverride(None), inode.path
        override.version = _version(inode)
        self._overrides[path] = override
        self._overrides.move_to_end(path)
        if len(self._overrides) > _REMEMBERED:
            self._overrides.popitem(last=False)
        return override

    def drop(self, path: str) -> None:
        self._overrides.pop(path, None)


def _version(inode: Inode) -> Hashable:
    if isinstance(inode.node, ObjectNode):
        return inode.node.info.generation
    return inode.number if isinstance(inode.node, FileNode) else None
