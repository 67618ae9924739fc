"""Giving the kernel a node id other than `st_ino`, which pyfuse3 sets together with it.

An id of 0 lists a name without making an inode for it; the C library would skip a name whose
`st_ino` is 0. And a file whose id is renewed can keep its `st_ino`.
"""

import ctypes

import pyfuse3

_NODE_ID_AT = object.__basicsize__  # It is the first field of the first member.


def set_node_id(attributes: pyfuse3.EntryAttributes, number: int) -> None:
    """Call this only if `CAN_SET_NODE_ID`, since it writes into pyfuse3's private structure."""
    _field(attributes).value = number


def _field(attributes: pyfuse3.EntryAttributes) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(id(attributes) + _NODE_ID_AT)


def _is_where_expected() -> bool:
    probe = pyfuse3.EntryAttributes()
    probe.st_ino = mark = pyfuse3.InodeT(0x1234_5678_9ABC)
    if _field(probe).value != mark:
        return False
    set_node_id(probe, 0)
    return not probe.st_ino  # The getter of `st_ino` reads the node id.


CAN_SET_NODE_ID = _is_where_expected()
