"""The engine behind blocking calls, and the package's lazy names."""

import sys
import threading

import pytest
import trio

from arrayfs.core.api import blocking
from arrayfs.core.base.errors import NotFound
from arrayfs.core.stores.sources import Access
from tests.support.mounts import run

FORKING = """
import os, sys
from arrayfs.core.api import blocking
from arrayfs.core.stores.sources import Access

def read():
    runtime = blocking.runtime()
    return bytes(runtime.run(lambda: runtime.bucket(sys.argv[1], Access()).store.read("a")).data)

assert read() == b"abc"
if not os.fork():
    os._exit(0 if read() == b"abc" else 1)
assert os.wait()[1] == 0 and read() == b"abc"
"""


def test_errors_reach_the_caller(tmp_path):
    runtime = blocking.runtime()
    with pytest.raises(NotFound, match="missing"):
        runtime.run(lambda: runtime.bucket(str(tmp_path), Access()).store.read("missing"))


def test_cancelling_a_future_stops_its_work():
    stopped = threading.Event()

    async def work():
        try:
            await trio.sleep_forever()
        finally:
            stopped.set()

    assert blocking.runtime().submit(work).cancel()
    assert stopped.wait(20)


def test_a_forked_child_reads_too(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert run(sys.executable, "-c", FORKING, tmp_path).returncode == 0
