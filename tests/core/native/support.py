"""What the tests of the executor share."""

import gc
from contextlib import contextmanager

import trio

from arrayfs.core.native._native import pool_usage
from tests.support.mounts import PATIENCE, wait_for


@contextmanager
def no_buffer_left():
    """Native threads may take a moment to let go of the buffers of work that was cancelled."""

    def taken():
        gc.collect()
        return pool_usage()[0]

    before = taken()
    yield
    wait_for(lambda: taken() <= before, "the pool's buffers to be freed")


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():
            await trio.sleep(0.005)
