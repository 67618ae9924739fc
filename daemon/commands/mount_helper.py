"""What mount(8) runs: `SOURCE DIR [-sfnv] [-o OPTIONS]`, with almost no environment."""

import dataclasses
import os
import sys
from collections.abc import Sequence

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.daemon import launch
from arrayfs.daemon.settings import OPTIONS, parse_settings, split_mount_options
from arrayfs.daemon.terminal import printable

_MOUNT_FAILURE = 32  # As mount(8) documents it.
_CONNECTING_SECONDS = 20


def mount(source: str, mountpoint: str, options: Sequence[str], sloppy: bool, fake: bool) -> None:
    os.environ.setdefault("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
    given = split_mount_options(options)
    try:
        settings = parse_settings({k: v for k, v in given.items() if k in OPTIONS or not sloppy})
        if not fake:
            # A boot may be waiting, so a silent source gets less time than a read would.
            timeout = settings.timeout if "timeout" in given else _CONNECTING_SECONDS
            launch.mount(
                source, mountpoint, dataclasses.replace(settings, foreground=False), timeout
            )
    except (ArrayfsError, OSError) as error:
        print(f"mount.arrayfs: {printable(str(error))}", file=sys.stderr)
        sys.exit(_MOUNT_FAILURE)
