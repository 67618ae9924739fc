"""Where a writable mount holds what is written."""

import os
from pathlib import Path

from arrayfs.core.base.errors import BadRequest
from arrayfs.daemon.logs import state_folder

_FALLBACK_FOLDER = "/var/tmp"  # For users without a home. Our files there are private.


def prepare_spool(chosen: str | None, mountpoint: str) -> str:
    for folder in [chosen] if chosen else [f"{state_folder()}/spool", _FALLBACK_FOLDER]:
        if Path(os.path.realpath(folder)).is_relative_to(mountpoint):
            problem = "it is inside the mount point"
            continue
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        except OSError as error:
            problem = str(error.strerror)
            continue
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
        problem = "Permission denied"
    raise BadRequest(
        f"cannot hold written data in {folder}: {problem}; name another folder with --spool-dir"
    )
