"""TensorStore as a peer, for any family whose format it reads."""

import os
from collections.abc import Callable
from functools import partial

import tensorstore as ts

from scripts.benchmarks.harness import Bench, Bucket, Run
from scripts.benchmarks.timing import Reading, checksum, timed

# Which is fastest depends on the cores, so all are run and the best counts. None is its default.
REQUEST_LIMITS = (None, 64, 128)


def tensorstore_peers(
    bench: Bench, bucket: Bucket, driver: str, key: str, expected: str
) -> dict[str, Callable[[], Run]]:
    """Contenders for `Bench.race` that read the whole array at `key`."""
    peers: dict[str, Callable[[], Run]] = {}
    for limit in REQUEST_LIMITS:
        spec: dict[str, object] = {
            "driver": driver,
            "kvstore": {"driver": "gcs", "bucket": bucket.name, "path": f"{key}/"},
            "context": {"gcs_request_concurrency": {"limit": limit}} if limit else {},
        }
        name = f"TensorStore, {limit} requests" if limit else "TensorStore, defaults"
        peers[name] = partial(bench.measure, partial(_read, bench.store.url, spec), expected)
    return peers


def _read(url: str, spec: dict[str, object]) -> Reading:
    os.environ["TENSORSTORE_GCS_HTTP_URL"] = url
    seconds, array = timed(lambda: ts.open(spec, read=True).result().read().result())
    return Reading(seconds, checksum(array))
