"""The engine behind blocking calls, and the package's lazy names."""

import gc
import sys
import threading
import weakref
from functools import partial

import pytest
import trio

from arrayfs.core.api import blocking
from arrayfs.core.base.errors import NotFound
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.sources import Access
from tests.support.mounts import run, wait_for

FORKING = """
import os, socket, sys
from contextlib import suppress
from arrayfs.core.api import blocking
from arrayfs.core.stores.sources import Access

def read():
    runtime = blocking.runtime()
    return bytes(runtime.run(lambda: runtime.bucket(sys.argv[1], Access()).store.read("a")).data)

def connections():
    count = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found = socket.socket(fileno=int(descriptor))
            count += found.family == socket.AF_INET
            found.detach()
    return count

assert read() == b"abc"
assert connections() == sys.argv[1].startswith("http")
if not os.fork():
    os._exit(0 if not connections() and read() == b"abc" else 1)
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


def test_a_forked_child_keeps_none_of_the_connections_of_its_parent(module_gcs):
    module_gcs.put("a", b"abc", updated=1)
    assert run(sys.executable, "-c", FORKING, module_gcs.http_source).returncode == 0


def test_a_result_is_freed_without_the_cycle_collector():
    async def work():
        return threading.Event()

    gc.disable()
    try:
        result = weakref.ref(blocking.runtime().run(work))
        wait_for(lambda: result() is None, "the result to be freed")
    finally:
        gc.enable()


def test_a_bucket_is_closed_once_it_is_neither_held_nor_recent(tmp_path):
    runtime, closed = blocking.runtime(), []

    async def bucket(name):
        found = runtime.bucket(str(tmp_path / name), Access())
        weakref.finalize(found.store, closed.append, found.store.backend.root)
        return found

    async def overwrite():
        first = await bucket("dropped")
        await first.write("a", b"old", replaces=Condition.ANY)
        await first.folder("", 0).read("a", limit=3)
        await first.write("a", b"new", replaces=Condition.ANY)

    async def read_again():
        return bytes((await (await bucket("dropped")).folder("", 0).read("a", limit=3)).data)

    (tmp_path / "dropped").mkdir()
    held = runtime.run(partial(bucket, "held"))
    runtime.run(overwrite)
    for number in range(40):
        runtime.run(partial(bucket, str(number)))
    gc.collect()
    wait_for(lambda: str(tmp_path / "dropped") in closed, "the bucket to be closed")
    assert runtime.run(partial(bucket, "held")) is held
    assert str(tmp_path / "held") not in closed
    assert runtime.run(read_again) == b"new"
