"""Work ends with the process that waits for it, and never for one that still does."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from arrayfs.daemon.commands import status
from tests.support.mounts import PATIENCE, wait_for
from tests.support.samples import noise, ramp, zarr_objects

DATA = noise(4 << 20)
# It opens the file for a child, which reads it, and waits to be killed.
BEQUEATH = """
import os, sys, time
file = open(sys.argv[1], "rb")
if os.fork():
    time.sleep(600)
sys.stdout.buffer.write(file.read())
"""


@pytest.fixture
def mnt(gcs, mount):
    gcs.put("file", DATA)
    gcs.put_all(zarr_objects(ramp((64, 64)), (8, 8)), "array")
    mnt = mount(gcs, "--timeout", 600)
    for name in "file", "array@/data.raw":
        os.stat(mnt / name)
    return mnt


def in_flight(mnt):
    return status.collect(str(mnt))["mounts"][0]["requests_in_flight"]


@pytest.mark.parametrize("name", ["file", "array@/data.raw"], ids=["in-read", "in-open"])
def test_a_killed_reader_leaves_no_request(gcs, mnt, name):
    with gcs.faults(stall=True, match="file|/c/"):
        reader = subprocess.Popen(["cat", mnt / name], stdout=subprocess.DEVNULL)
        wait_for(lambda: in_flight(mnt), "a request")
        reader.kill()
        reader.wait(PATIENCE)
        wait_for(lambda: not in_flight(mnt), "the requests to end")
    assert (mnt / "file").read_bytes() == DATA


def test_a_reader_outlives_the_process_that_opened_its_file(gcs, mnt):
    with ThreadPoolExecutor(1) as pool:
        with gcs.faults(stall=True):
            gcs.log()
            command = [sys.executable, "-c", BEQUEATH, mnt / "file"]
            opener = subprocess.Popen(command, stdout=subprocess.PIPE)
            output = pool.submit(opener.stdout.read)
            wait_for(gcs.log, "a request")
            opener.kill()
            opener.wait()
            time.sleep(1)  # The mount gives up the read that is waiting.
        assert output.result(PATIENCE) == DATA
