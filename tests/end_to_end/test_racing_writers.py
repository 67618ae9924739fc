"""Eight processes and two mounts write their own rows of one chunk, and no row is lost.

Object stores are behind a proxy that fails requests and loses replies. On every store, one more
writer is killed again and again.
"""

import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support import servers
from tests.support.mounts import run
from tests.support.proxy import proxying

WRITERS = """
import itertools, os, random, signal, sys, time, traceback
import numpy as np
import arrayfs, arrayfs.core.api.arrays.constructors

url, endpoint, rounds, *mounts = sys.argv[1:]
access = {"endpoint": endpoint or None, "anonymous": url.startswith("gs")}
rows = 10 * int(rounds)
arrayfs.create(url, shape=(rows + 1, 16), chunks=(rows + 1, 16), dtype="i4", **access)


def fork(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def in_python(first):
    array = arrayfs.open(url, **access)
    for row in range(first, rows, 10):
        array[row] = row + 1


def by_saving(first):
    for row in range(first, rows, 10):
        np.save(f"{mounts[0]}/a.zarr@/slice={row}/data.npy", np.full(16, row + 1, "i4"))


def by_mapping(first):
    mapped = np.load(f"{mounts[1]}/a.zarr@/data.npy", mmap_mode="r+")
    for row in range(first, rows, 10):
        mapped[row] = row + 1
        mapped.flush()


def until_killed():
    array = arrayfs.open(url, **access)
    while True:
        array[rows] = random.randrange(1 << 30)
        time.sleep(0.02)


writers = [fork(work, n) for n, work in enumerate([*[in_python] * 8, by_saving, by_mapping])]
while writers:
    victim = fork(until_killed)
    time.sleep(random.uniform(0.1, 0.5))
    os.kill(victim, signal.SIGKILL)
    assert os.waitpid(victim, 0)[1] == signal.SIGKILL
    for pid in list(writers):
        ended, status = os.waitpid(pid, os.WNOHANG)
        assert status == 0
        if ended:
            writers.remove(pid)
print(arrayfs.open(url, **access).read().tobytes().hex())
"""
ROUNDS = int(os.environ.get("RACING_ROUNDS", 2))


@pytest.mark.parametrize("kind", ["local", "gcs", "s3"])
def test_no_row_is_lost(request, kind, mount):
    bucket, endpoint = request.getfixturevalue(kind), ""
    with ExitStack() as stack:
        if kind != "local":
            proxy = stack.enter_context(proxying(bucket.url))
            proxy.at_random(0.1)
            endpoint = proxy.url
            flags = [endpoint if flag == bucket.url else flag for flag in bucket.flags]
            bucket = servers.Bucket(bucket.source, flags, bucket.env)
        mounts = [mount(bucket, "--allow-writes", "--ttl", "0") for _ in range(2)]
        arguments = f"{bucket.source}/a.zarr", endpoint, ROUNDS, *mounts
        printed = run(sys.executable, "-c", WRITERS, *arguments, env=bucket.env, timeout=100).stdout
    *rows, last = np.frombuffer(bytes.fromhex(printed), "i4").reshape(-1, 16).tolist()
    assert rows == [[row + 1] * 16 for row in range(10 * ROUNDS)]
    assert len(set(last)) == 1
    assert kind == "local" or (proxy.faults["failed"] and proxy.faults["lost"])
