"""A mode with its owner and group, and what two of them allow together."""

import os
from functools import lru_cache
from typing import NamedTuple

READ, WRITE, ENTER = 0o444, 0o222, 0o111


class Permissions(NamedTuple):
    mode: int
    uid: int
    gid: int

    @staticmethod
    def of(status: os.stat_result) -> "Permissions":
        return _shared(status.st_mode & 0o7777, status.st_uid, status.st_gid)

    @property
    def is_public(self) -> bool:
        return self.mode & READ == READ

    def with_mode(self, mode: int) -> "Permissions":
        return Permissions(mode, self.uid, self.gid)

    def of_contents(self) -> "Permissions":
        """What this folder leaves of the right to read and write the files in it."""
        entering = self.mode & ENTER
        return self.with_mode(entering << 2 | entering << 1)

    def for_owners(self, uid: int, gid: int) -> "Permissions":
        """The most that can be allowed under other owners, without letting anybody more in."""
        anybody = self.mode >> 3 & self.mode & 7
        # Our own user is held back by the source itself, so it can take the owner's place.
        user = self.mode >> 6 & 7 if uid in (self.uid, os.geteuid()) else anybody
        if gid == self.gid:
            return Permissions(user << 6 | self.mode & 0o77, uid, gid)
        return Permissions(user << 6 | anybody << 3 | anybody, uid, gid)

    def narrowed(self, other: "Permissions") -> "Permissions":
        """Allows only what both allow."""
        _, uid, gid = other if self.is_public and not other.is_public else self
        if self.uid != other.uid and not (self.is_public or other.is_public):
            uid = os.geteuid()
        mode = self.for_owners(uid, gid).mode & other.for_owners(uid, gid).mode
        return Permissions(mode, uid, gid)


_shared = lru_cache(256)(Permissions)
"""The files of a large folder have few different ones, and each inode keeps its own."""
