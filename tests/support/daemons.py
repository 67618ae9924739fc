"""A real `arrayfs daemon`, and commands run by other users."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from arrayfs.daemon import mounts
from arrayfs.daemon.control import client
from tests.support.mounts import ARRAYFS, run, wait_for

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")


@contextmanager
def public_folder():
    """Other users cannot get into pytest's own folders."""
    with tempfile.TemporaryDirectory(prefix="afs-public-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def as_user(uid, *groups, python=False):
    """The start of a command. With `python` it can read our Python, wherever that is installed."""
    command = ["setpriv", f"--reuid={uid}", f"--regid={uid}"]
    command.append(f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups")
    if python:
        command += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return command


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def status_of(path):
    """What the process of the mount at `path` says of itself; None if it says nothing."""
    with suppress(Exception):
        return client.ask(mounts.list_mounts()[str(path)], {"command": "status"}, timeout=0.5)
    return None


def toml(top, tables):
    def lines(table):
        return "".join(
            f"{key} = {json.dumps(value, default=str)}\n" for key, value in table.items()
        )

    return lines(top) + "".join(f"[[mount]]\n{lines(table)}" for table in tables)


class Daemon:
    """Its mounts lie in `folder`. It believes that systemd started it."""

    def __init__(self, folder, top, tables, prefix=()):
        self.folder, self.config = folder, folder / "arrayfs.toml"
        self.config.write_text(toml(top, tables))
        self._systemd = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._systemd.bind(f"\0{folder}")
        self._systemd.settimeout(40)
        with (folder / "log").open("w") as log:
            stream = os.fstat(log.fileno())
            environment = {
                "NOTIFY_SOCKET": f"@{folder}",
                "WATCHDOG_USEC": "1500000",
                "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
            }
            self.process = subprocess.Popen(
                [
                    "setpriv",
                    "--pdeathsig=TERM",
                    *prefix,
                    ARRAYFS,
                    "daemon",
                    "--config",
                    self.config,
                ],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )

    def log(self):
        return (self.folder / "log").read_text()

    def notified(self, text):
        """The next message to systemd that holds `text`."""
        return wait_for(lambda: text in (said := self._systemd.recv(4096).decode()) and said, text)

    def reload(self, text):
        self.config.write_text(text)
        self._systemd.setblocking(False)
        with suppress(BlockingIOError):  # A full queue would lose the next messages.
            while self._systemd.recv(4096):
                pass
        self._systemd.settimeout(40)
        self.process.send_signal(signal.SIGHUP)
        self.notified("RELOADING=1")
        return self.notified("READY=1")

    def close(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        self.process.kill()
        self.process.wait()
        self._systemd.close()
        for point in mounts.list_mounts():
            if Path(point).is_relative_to(self.folder):
                run("fusermount3", "-uz", point, check=False)
