"""The daemon's work as root: making, tuning and detaching mounts, and giving root up.

A mount's process gives it up for good, before it imports the engine and while it has one thread.
"""

import ctypes
import dataclasses
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import arrayfs
from arrayfs.core.base.errors import BadRequest, Denied
from arrayfs.core.base.limits import KiB
from arrayfs.daemon import mounts
from arrayfs.daemon.settings import Settings

_PR_SET_KEEPCAPS, _PR_SET_NO_NEW_PRIVS = 8, 38
_CAPABILITY_VERSION, _CAP_DAC_READ_SEARCH = 0x20080522, 2
log = logging.getLogger(__name__)

_FLAGS = {"ro": 1, "rw": 0, "nosuid": 2, "nodev": 4}
_MNT_FORCE, _MNT_DETACH, _UMOUNT_NOFOLLOW = 1, 2, 8
_BACKGROUND_READS = 1024


@dataclasses.dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: list[int]
    home: str


def unreadable_installation(user: User) -> str | None:
    """A folder of Python or of arrayfs that `user` cannot get into. Needs root."""
    folders = [sys.base_prefix, sys.prefix, os.path.dirname(arrayfs.__file__)]
    return next((folder for folder in folders if not can_read(user, folder)), None)


def can_read(user: User, path: str) -> bool:
    """Ask the kernel whether `user` can read `path`, by briefly taking on that identity."""
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups(user.groups)
        os.setegid(user.gid)
        os.seteuid(user.uid)
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except PermissionError:
        return False
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)
    return True


def copy_credentials(user: User, settings: Settings) -> Settings:
    """Copy the key file into memory for the engine, so that the file can stay private to root."""
    try:
        if not settings.credentials or can_read(user, settings.credentials):
            return settings
        key = Path(settings.credentials).read_bytes()
    except OSError as error:
        raise Denied(f"cannot read {settings.credentials}: {error.strerror}") from error
    os.write(copy := os.memfd_create("credentials"), key)
    return dataclasses.replace(settings, credentials=f"/proc/self/fd/{copy}")


def become(user: User, *, reading_all: bool = False) -> None:
    """Switch to `user`. With `reading_all`, keep only the capability to read any file."""
    try:
        _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call_libc("prctl", _PR_SET_KEEPCAPS, *map(ctypes.c_ulong, (reading_all, 0, 0, 0)))
        os.setgroups(user.groups)
        os.setresgid(user.gid, user.gid, user.gid)
        os.setresuid(user.uid, user.uid, user.uid)
        kept = reading_all << _CAP_DAC_READ_SEARCH
        header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)(kept, kept)
        _call_libc("capset", header, sets)
    except OSError as error:
        raise BadRequest(f"cannot become the user {user.uid}: {error.strerror}") from error
    os.environ["HOME"] = user.home


def _call_libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(url: str, mountpoint: str, settings: Settings) -> int:
    """Mount, and give the descriptor on which the kernel's requests will arrive."""
    options = mounts.options_for(settings)
    flags = ctypes.c_ulong(sum(_FLAGS.get(option, 0) for option in options))
    descriptor = os.open("/dev/fuse", os.O_RDWR)
    data = [f"fd={descriptor}", "rootmode=40000", "user_id=0", f"group_id={os.getgid()}"]
    data += [option for option in options if option not in _FLAGS]
    words = map(os.fsencode, (url, mountpoint, f"fuse.{mounts.SUBTYPE}"))
    try:
        _call_libc("mount", *words, flags, ",".join(data).encode())
    except OSError as error:
        os.close(descriptor)
        raise BadRequest(f"cannot mount on {mountpoint}: {error.strerror}") from error
    return descriptor


def detach(mountpoint: str) -> None:
    """Take a mount away whatever its state. Its readers get an error."""
    if os.getuid():
        mounts.unmount(mountpoint, lazy=True)
    else:
        _call_libc("umount2", os.fsencode(mountpoint), _MNT_FORCE | _MNT_DETACH | _UMOUNT_NOFOLLOW)


def tune(mount: mounts.Mount, read_ahead: int) -> None:
    """Raise the readahead and queue limits. Call after the handshake, which resets both."""
    try:
        Path(f"/sys/class/bdi/{mount.device}/read_ahead_kb").write_text(str(read_ahead // KiB))
    except OSError as error:
        log.warning("%s: cannot raise the kernel's readahead: %s", mount.point, error.strerror)
    # The handshake asks for as much, but the kernel caps what an unprivileged process asks for.
    connection = Path("/sys/fs/fuse/connections", mount.device.partition(":")[2])
    with suppress(OSError):  # A container may lack fusectl.
        (connection / "max_background").write_text(str(_BACKGROUND_READS))
        (connection / "congestion_threshold").write_text(str(_BACKGROUND_READS * 3 // 4))
