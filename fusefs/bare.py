"""Listing a name without giving the kernel an inode for it.

FUSE takes a node id of 0 for "the name only". pyfuse3 sets the node id together with `st_ino`, and
the C library skips names whose `st_ino` is 0, so the one is cleared behind its back.
"""

import ctypes

import pyfuse3

_NODE_ID_AT = object.__basicsize__  # It is the first field of the first member.


def make_bare(attributes: pyfuse3.EntryAttributes) -> bool:
    """False, with nothing changed, if pyfuse3 keeps it elsewhere."""
    node_id, number = ctypes.c_uint64.from_address(id(attributes) + _NODE_ID_AT), attributes.st_ino
    if node_id.value != number:
        return False
    node_id.value = 0
    if attributes.st_ino:
        node_id.value = number
    return not attributes.st_ino
