"""The processes under abuse: a fake store that a scenario fills, and mounts of it."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import IncompleteRead
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

from scripts.benchmarks import servers
from scripts.benchmarks.timing import Failed, proc_bytes
from scripts.fakestore import Server
from scripts.scenarios.harness import MIB, PATIENCE, Check, Trial, fork, mount_points, wait_for

BUCKET = "bucket"
OVERHEAD_MIB = 200

Put = Callable[[str, bytes], object]


class Store(servers.Store):
    """`put`, `delete`, `get` and `keys` are those of somebody who does not use the mount."""

    def put(self, key: str, data: bytes, gzipped: bool = False) -> None:
        self._change("PUT", key, data, encoding="gzip" * gzipped)

    def delete(self, key: str) -> None:
        self._change("DELETE", key, None)

    def get(self, key: str) -> bytes | None:
        return _download(f"{self.url}/{BUCKET}/{quote(key)}")

    def keys(self) -> list[str]:
        found, token = [], ""
        while True:
            url = f"{self.url}/storage/v1/b/{BUCKET}/o?{urlencode({'pageToken': token})}"
            page = json.loads(_download(url) or b"")
            found += [item["name"] for item in page.get("items", ())]
            if not (token := page.get("nextPageToken")):
                return found

    def _change(self, method: str, key: str, data: bytes | None, **labels: str) -> None:
        url = f"{self.url}/_object?{urlencode({'bucket': BUCKET, 'name': key, **labels})}"
        urlopen(Request(url, data, method=method), timeout=PATIENCE).close()


def _download(url: str) -> bytes | None:
    """The store's faults hit us too."""
    for _ in range(20):
        try:
            with urlopen(url, timeout=PATIENCE) as reply:
                return bytes(reply.read())
        except (HTTPError, IncompleteRead) as error:
            if isinstance(error, HTTPError) and error.code == 404:
                return None
    raise Failed(f"{url} keeps failing")


@contextmanager
def serve(
    trial: Trial, fill: Callable[[Put], object] = lambda put: None, root: Path | None = None
) -> Iterator[Store]:
    """`fill` runs in the store's own process, which keeps the objects in memory.

    The folders in `root` are buckets too.
    """

    def work(pipe: Connection) -> None:
        server = Server(root)
        server.dice.seed(trial.seed)
        server.storage.create_bucket(BUCKET)
        fill(lambda key, data: server.storage.put(BUCKET, key, data))
        pipe.send(server.url)
        server.serve_forever()

    process, pipe = fork(work)
    try:
        yield Store(pipe.recv())
    finally:
        process.kill()
        process.join()


def memory_check(peak_rss: int, memory_mib: int) -> Check:
    what = f"peak RSS with a budget of {memory_mib} MiB"
    return Check.under(what, peak_rss / MIB, memory_mib + OVERHEAD_MIB, "MiB")


@dataclass(frozen=True)
class Mount(servers.Mount):
    process: subprocess.Popen[bytes]
    log: Path
    memory_mib: int

    def rss(self) -> int:
        return proc_bytes(f"/proc/{self.pid}/status", "VmRSS")

    def threads(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/task"))

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def kill(self) -> None:
        self.process.kill()
        self.process.wait(PATIENCE)

    def memory_check(self) -> Check:
        return memory_check(self.peak_rss(), self.memory_mib)

    def crashes(self) -> list[str]:
        """The tracebacks in the log. An error that is meant is logged without one."""
        parts = self.log.read_text(errors="replace").split("Traceback (most recent call last):")
        return [part[-1500:] for part in parts[1:]]

    def log_check(self) -> Check:
        return Check.none("internal errors", self.crashes())


@contextmanager
def mounted(
    trial: Trial,
    source: Store | os.PathLike[str],
    *flags: str,
    memory_mib: int = 128,
) -> Iterator[Mount]:
    """What a killed mount left stays on the mount point, for the next one to deal with."""
    path, log = trial.folder / "mnt", trial.folder / "mnt.log"
    if not mount_points(path):
        path.mkdir(exist_ok=True)
    command = [*servers.arrayfs_program(), "mount", "--foreground", f"--memory={memory_mib}M"]
    if isinstance(source, Store):
        command += ["--anonymous", f"--endpoint={source.url}", f"gs://{BUCKET}"]
    else:
        command.append(os.fspath(source))
    with (
        log.open("ab") as output,
        servers.running([*command, str(path), *flags], output, output) as process,
    ):
        wait_for(lambda: _answers(path) or process.poll() is not None, "the mount")
        if process.poll() is not None:
            raise Failed(f"arrayfs did not mount: {log.read_text()[-300:]}")
        yield Mount(path, process.pid, process, log, memory_mib)


def _answers(path: Path) -> bool:
    try:
        return bool(mount_points(path) and os.statvfs(path) and mount_points(path))
    except OSError:
        return False
