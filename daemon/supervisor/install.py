"""`arrayfs service install`: put the unit, the mount helper and an example config in place."""

import os
import shlex
import sys
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from arrayfs.core.base.errors import BadRequest
from arrayfs.daemon.supervisor import config
from arrayfs.daemon.terminal import printable

_MARK = "# Written by `arrayfs service install`, which replaces it.\n"


class _File(NamedTuple):
    path: str
    text: str
    mode: int = 0o644
    is_ours: bool = True
    """If False, the administrator may edit the file, so it is never replaced."""


def install(user: bool, root: str | None) -> None:
    if not user and not root and os.getuid():
        raise BadRequest("only root can install the system's service; add --user for your own")
    files = _user_files() if user else _system_files()
    paths = [Path(root or "/", file.path.lstrip("/")) for file in files]
    for file, path in zip(files, paths, strict=True):
        if file.is_ours and path.exists() and _MARK.encode() not in path.read_bytes():
            raise BadRequest(f"{path} was not written by arrayfs; move it away first")
    for file, path in zip(files, paths, strict=True):
        print(printable(f"{_write(file, path):9} {path}"))
    systemctl = "systemctl --user" if user else "systemctl"
    print(
        f"\nName your mounts in {printable(files[-1].path)}, and then run:\n"
        f"  {systemctl} daemon-reload\n  {systemctl} enable --now arrayfs"
    )


def _system_files() -> list[_File]:
    helper = _template("mount.arrayfs", ARRAYFS=shlex.join(_command()))
    helper = helper.replace("\n", "\n" + _MARK, 1)
    example = _template(
        "arrayfs.toml", CACHE="/var/cache/arrayfs", MOUNTS="/mnt", CONFIG="/etc/arrayfs"
    )
    return [
        _File("/etc/systemd/system/arrayfs.service", _unit("arrayfs.service")),
        _File("/etc/systemd/user/arrayfs.service", _unit("arrayfs-user.service")),
        _File("/etc/sysusers.d/arrayfs.conf", _MARK + _template("sysusers.conf")),
        _File("/sbin/mount.arrayfs", helper, 0o755),
        _File("/sbin/mount.fuse.arrayfs", helper, 0o755),
        _File("/etc/arrayfs/arrayfs.toml", example, 0o600, is_ours=False),
    ]


def _user_files() -> list[_File]:
    home = config.user_folder()
    example = _template(
        "arrayfs.toml", CACHE="~/.cache/arrayfs", MOUNTS="~", CONFIG="~/.config/arrayfs"
    )
    return [
        _File(f"{home}/systemd/user/arrayfs.service", _unit("arrayfs-user.service")),
        _File(f"{home}/arrayfs/arrayfs.toml", example, 0o600, is_ours=False),
    ]


def _command() -> list[str]:
    """A command for arrayfs that needs no PATH, and imports nothing from its working directory."""
    return [sys.executable, "-P", "-m", "arrayfs"]


def _unit(name: str) -> str:
    program, *arguments = _command()
    quoted = program.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return _MARK + _template(name, ARRAYFS=" ".join([f'"{quoted}"', *arguments]))


def _template(name: str, **values: str) -> str:
    text = (resources.files(__package__) / "system" / name).read_text()
    for key, value in values.items():
        text = text.replace(f"@{key}@", value)
    return text


def _write(file: _File, path: Path) -> str:
    existed, data = path.exists(), os.fsencode(file.text)
    if existed and not file.is_ours:
        return "kept"
    if existed and path.read_bytes() == data:
        return "unchanged"
    os.umask(0o022)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_bytes(data)
    temporary.chmod(file.mode)
    temporary.replace(path)
    return "replaced" if existed else "wrote"
