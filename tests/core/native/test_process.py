"""Reads that are in flight when the process forks, is interrupted or exits, or a disk hangs."""

import os
import signal
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import trio

from arrayfs.core.base.errors import TimedOut
from arrayfs.core.runtime.budget import usable_cores
from arrayfs.core.stores.local import LocalBackend
from arrayfs.core.stores.store import Store
from tests.core.stores.test_http import certificate, serving, trusted  # noqa: F401
from tests.support.mounts import run, wait_for
from tests.support.samples import noise, zarr_objects

READING = """
import os, signal, sys, threading, numpy, arrayfs
from arrayfs.core.api import blocking

expected = numpy.arange(1 << 18, dtype="u4").reshape(32, -1)
has_read = threading.Semaphore(0)

def check():
    array = arrayfs.open(sys.argv[1])
    blocking.runtime().engine.cache.native.evict(1 << 40, float("inf"))
    if not numpy.array_equal(array.read(), expected):
        os._exit(3)
    has_read.release()

def keep_reading():
    while True:
        check()

for _ in range(2):
    threading.Thread(target=keep_reading, daemon=True).start()
for _ in range(3):
    has_read.acquire()
"""
ENDINGS = {
    "exit": "",
    "fork": """
for _ in range(3):
    if not (child := os.fork()):
        signal.alarm(50)
        check()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    check()
""",
    "interrupt": """
for delay in range(5):
    try:
        threading.Timer(delay / 100, signal.pthread_kill, [threading.get_ident(), 2]).start()
        keep_reading()
    except KeyboardInterrupt:
        check()
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("place", ["local", "https"])
def test_the_process_goes_on_or_ends_cleanly(local, trusted, place, ending):  # noqa: F811
    values = np.arange(1 << 18, dtype="u4").reshape(32, -1)
    local.put_all(zarr_objects(values, (1, values.shape[1])), "a.zarr")

    class Handler(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def end_headers(self):
            self.send_header("ETag", '"1"')
            super().end_headers()

    with serving(partial(Handler, directory=local.root), trusted) as url:
        source = f"{url if place == 'https' else local.source}/a.zarr"
        start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        program = start + READING + ENDINGS[ending]
        result = run(sys.executable, "-W", "ignore", "-c", program, source, timeout=100)
    assert result.stderr == ""


async def test_a_local_read_that_hangs_times_out_and_holds_up_no_other(local, mount, tmp_path):
    local.put("key", noise(50_000))
    (tmp_path / "other").write_bytes(b"other")
    mounted = mount(local.source)
    hung = Store(LocalBackend(str(mounted.path)), 0.5)
    os.kill(mounted.pid, signal.SIGSTOP)
    try:
        wait_for(lambda: is_stopped(mounted.pid), "the mount to stop")

        async def time_out():
            with pytest.raises(TimedOut, match="key"):
                await hung.read("key")

        async with trio.open_nursery() as nursery:
            for _ in range(usable_cores() + 2):  # More than there are workers.
                nursery.start_soon(time_out)
        assert (await Store(LocalBackend(str(tmp_path)), 60).read("other")).data == b"other"
    finally:
        os.kill(mounted.pid, signal.SIGCONT)
    assert (await Store(hung.backend, 60).read("key")).data == noise(50_000)


def is_stopped(process):
    threads = Path(f"/proc/{process}/task").glob("*/status")
    return all("(stopped)" in status.read_text() for status in threads)
