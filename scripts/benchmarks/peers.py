"""TensorStore as a peer, for any family whose format it reads."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorstore as ts

from scripts.benchmarks.harness import Bench, Bucket, Run
from scripts.benchmarks.timing import Reading, checksum, timed

# Which is fastest depends on the cores, so all are run and the best counts. None is its default.
REQUEST_LIMITS = (None, 64, 128)


def read_whole(array: Any) -> Any:
    return array.read().result()


def tensorstore_peers(
    bench: Bench,
    bucket: Bucket,
    driver: str,
    key: str,
    expected: str,
    read: Callable[[Any], Any] = read_whole,
    cache: int = 0,
) -> dict[str, Callable[[], Run]]:
    """Contenders for `Bench.race` that `read` the array at `key`, with so large a `cache`."""
    peers: dict[str, Callable[[], Run]] = {}
    for limit in REQUEST_LIMITS:
        spec: dict[str, object] = {
            "driver": driver,
            "kvstore": {"driver": "gcs", "bucket": bucket.name, "path": f"{key}/"},
            "context": {
                "cache_pool": {"total_bytes_limit": cache},
                **({"gcs_request_concurrency": {"limit": limit}} if limit else {}),
            },
            # By default it would ask the store about each cached chunk at each read.
            "recheck_cached_data": "open",
        }
        name = f"TensorStore, {limit} requests" if limit else "TensorStore, defaults"
        peers[name] = partial(bench.measure, partial(_read, bench.store.url, spec, read), expected)
    return peers


def _read(url: str, spec: dict[str, object], read: Callable[[Any], Any]) -> Reading:
    os.environ["TENSORSTORE_GCS_HTTP_URL"] = url
    seconds, array = timed(lambda: read(ts.open(spec, read=True).result()))
    return Reading(seconds, checksum(array))
