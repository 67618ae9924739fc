"""Beam's direct runners, in a Python that has the packages of requirements-beam.lock.

The runners are named, because plain `DirectRunner` would first try to download Prism.
"""

import sys

import numpy as np

import arrayfs
from tests.core.api.support import by_tensorstore, noise, reach
from tests.support.environment import CHECKOUT
from tests.support.mounts import run

PIPELINES = """
import sys
import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
import arrayfs
from arrayfs.beam import ReadChunks, WriteChunks

source = arrayfs.open(sys.argv[1], endpoint=sys.argv[2], anonymous=True)
doubled, turned, denied = (
    arrayfs.open(url, endpoint=sys.argv[2], anonymous=True) for url in sys.argv[3:]
)
with beam.Pipeline(BundleBasedDirectRunner(), PipelineOptions([])) as pipeline:
    pairs = pipeline | ReadChunks(source) | beam.MapTuple(lambda index, x: (index, 2 * x))
    pairs | WriteChunks(doubled)
with beam.Pipeline(FnApiRunner(), PipelineOptions([], direct_num_workers=2)) as pipeline:
    pipeline | ReadChunks(source[3:], (9, -1)) | beam.Reshuffle() | WriteChunks(turned.T[3:])
    pipeline | "None" >> ReadChunks(source[:0]) | beam.Map(lambda _: 1 / 0)
try:
    with beam.Pipeline(FnApiRunner(), PipelineOptions([])) as pipeline:
        pipeline | beam.Create([((0, 0), 1)]) | WriteChunks(denied)
except Exception as error:
    print(error)
"""


def test_pipelines_read_and_write_by_chunk(gcs, tmp_path):
    values, options = noise((30, 25)), {"shape": (30, 25), "dtype": "uint16", **reach(gcs)}
    urls = [f"{gcs.source}/{name}" for name in ("source", "doubled", "denied")]
    source, doubled, _ = (arrayfs.create(url, chunks=(8, 10), **options) for url in urls)
    source.write(values)
    arrayfs.create(tmp_path / "turned", shape=(25, 30), dtype="uint16", chunks=7)
    gcs.log()
    with gcs.faults(match="^denied/c", status=403):
        words = [urls[0], gcs.url, urls[1], tmp_path / "turned", urls[2]]
        env = {"PYTHONPATH": str(CHECKOUT / ".venv/beam")}
        result = run(sys.executable, "-c", PIPELINES, *words, env=env, timeout=100)
        requests = gcs.log()
    assert "denied/c/0/0" in result.stdout
    assert sum(r.key.startswith("source/c/") for r in requests) == 2 * 12
    assert [r.kind for r in requests if r.key.startswith("doubled/c/")] == ["write"] * 12
    np.testing.assert_array_equal(doubled, 2 * values)
    values[:3] = 0
    np.testing.assert_array_equal(by_tensorstore(tmp_path / "turned").read().result(), values.T)
