import multiprocessing
import sys
from contextlib import contextmanager

import numpy as np
import tensorstore as ts

from arrayfs.daemon.cli import cli

FORK = multiprocessing.get_context("fork")


def noise(shape, dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(1, 200, shape).astype(dtype)


def reach(bucket):
    return {"endpoint": bucket.url, "anonymous": True}


def by_tensorstore(path, driver="zarr3", **spec):
    kvstore = {"driver": "file", "path": f"{path}/"}
    return ts.open({"driver": driver, "kvstore": kvstore, **spec}).result()


def copy(*words):
    """The command, in this process."""
    cli(["copy", *map(str, words)], standalone_mode=False)


@contextmanager
def forked(function, *arguments):
    """A child that is killed on leaving, if it still runs."""
    sys.stdout.flush()
    process = FORK.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
