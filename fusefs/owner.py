"""The owners and modes that a mount shows, which the kernel then enforces."""

import os
from dataclasses import dataclass

from arrayfs.core.stores.permissions import Permissions


@dataclass(frozen=True)
class Owner:
    uid: int
    gid: int
    umask: int
    shared: bool = False
    """Whether other users can use the mount."""
    masks_all: bool = True
    """Whether the umask also narrows what has a mode of its own."""

    def shown(self, own: Permissions | None, is_folder: bool) -> Permissions:
        """`uid` and `gid` stand for the mounter's own, and for any that make no difference."""
        if own is None:
            return Permissions((0o777 if is_folder else 0o666) & ~self.umask, self.uid, self.gid)
        mode, uid, gid = own
        if not self.shared or uid == os.geteuid() or (own.is_public and self.uid != os.geteuid()):
            uid = self.uid
        if not self.shared or gid == os.getegid():
            gid = self.gid
        elif own.is_public and gid != self.gid:
            mode, gid = mode & ~0o077 | own.for_owners(own.uid, self.gid).mode & 0o077, self.gid
        return Permissions(mode & ~self.umask if self.masks_all else mode, uid, gid)
