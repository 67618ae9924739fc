"""Refusing at `open` what a local source would refuse at `close`, whose errors shells ignore.

The kernel cannot do it, since the mount shows other users' files as its owner's, and since a file
is stored by replacing it, which takes more rights than writing it does.
"""

import os
import stat

from arrayfs.core.base.errors import Denied


def check_may_store(path: str, keeps_bytes: bool) -> None:
    """Raises Denied unless this process can replace or create the file. Waits for the disk."""
    folder = os.path.dirname(path)
    try:
        above = os.stat(folder)
    except OSError:
        return  # Storing the file makes its folder.
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise Denied(f"{path}: storing it needs the right to list and change its folder")
    try:
        owner = os.stat(path).st_uid
    except OSError:
        return
    if not os.access(path, os.W_OK):
        raise Denied(f"{path}: the mount's user may not write it")
    if keeps_bytes and not os.access(path, os.R_OK):
        raise Denied(f"{path}: changing a part of it needs the right to read it")
    if above.st_mode & stat.S_ISVTX and os.geteuid() not in (0, owner, above.st_uid):
        raise Denied(f"{path}: in a sticky folder only its owner can replace it")
