"""What `scripts/bench` measures with, on a tiny array. No speed is judged here."""

import sys
import threading
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from scripts.benchmarks import chart, formats, headline, tls, workloads
from scripts.benchmarks.cpu import LOOP, Cpu, cpu_of
from scripts.benchmarks.harness import Bench
from scripts.benchmarks.report import Cost, Figure, Row, markdown
from scripts.benchmarks.servers import Place, serve
from scripts.benchmarks.timing import Failed, checksum
from tests.support.environment import CHECKOUT
from tests.support.mounts import run

VALUES = np.arange(64 * 64, dtype=np.uint16).reshape(64, 64)


def tiny(expected=VALUES):
    def build(folder):
        grid = {"name": "regular", "configuration": {"chunk_shape": [16, 16]}}
        metadata = {"shape": VALUES.shape, "data_type": "uint16", "chunk_grid": grid}
        formats.fill(formats.create(folder, "zarr3", metadata=metadata), VALUES)
        return {"all": checksum(expected)}

    def bucket(bench, times):
        return bench.bucket("tiny", build)

    return workloads.Volume("tiny", bucket, "zarr3", "vol", VALUES.nbytes, 512)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setattr(workloads, "room_for", lambda result: 0)
    with serve(tmp_path) as store:
        yield Bench(tmp_path, store, runs=1, with_peers=True)


@pytest.mark.parametrize(
    ("make", "peers"),
    [
        (partial(workloads.of_volume, place=Place.LOCAL), ["TensorStore", "zarr-python"]),
        (workloads.in_python, ["TensorStore", "zarr-python"]),
        pytest.param(partial(workloads.of_volume, place=Place.TLS), ["TensorStore"]),
    ],
    ids=["local", "python", "tls"],
)
def test_a_race_has_its_peers_and_the_cpu_of_the_event_loop(bench, make, peers):
    rows = list(headline.race(make("tiny", tiny(), at_least=1.0), bench))
    assert [row.peers[0].name.split()[0].rstrip(",") for row in rows] == peers
    assert rows[0].cost.chunks == 16
    assert rows[0].cost.runs[0].loop > 0


def test_a_wrong_result_fails_the_case(bench):
    with pytest.raises(Failed, match="wrong result"):
        list(headline.race(workloads.in_python("tiny", tiny(VALUES + 1), 1.0), bench))


def test_a_missing_nginx_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr(tls, "find_nginx", lambda: None)
    with pytest.raises(Failed, match="apt-get install nginx-light"), tls.serve_tls(tmp_path):
        pass


def test_cpu_is_summed_for_each_pool_of_threads():
    burnt, done = threading.Barrier(3), threading.Event()

    def burn():
        Path("/proc/thread-self/comm").write_text("arrayfs-burn")
        while time.thread_time() < 0.05:
            pass
        burnt.wait()
        done.wait()

    threads = [threading.Thread(target=burn) for _ in range(2)]
    for thread in threads:
        thread.start()
    burnt.wait()
    used = cpu_of(None)
    done.set()
    assert 0.09 < used.threads["arrayfs-burn"] < 0.2


def test_the_estimate_follows_from_the_event_loop():
    cost = Cost([Cpu(2.0, {LOOP: 0.25, "arrayfs-work": 1.75})], size=1 << 29, chunks=1000)
    assert markdown([Row("work", "", "met", cost=cost)]).endswith(
        "| work | 0.250 s | 0.500 s | 250 µs | 2.000 s | 4.000 s | 2,000 µs | 2.1 GB/s |"
    )


def test_the_fastest_peer_counts_and_the_chart_needs_no_ceiling():
    slow, fast = (Figure([speed], "MB/s", name=f"at {speed}") for speed in (50, 200))
    row = Row.against_peers("a < b", Figure([100], "MB/s"), [slow, fast], at_least=1.0)
    assert (row.ratio, row.verdict) == (0.5, "MISSED")
    texts = set(ElementTree.fromstring(chart.draw([row])).itertext())
    assert {"a < b", "beside at 200", "0.50×"} <= texts


def test_every_group_names_cases():
    listed = run(sys.executable, "-m", "scripts.benchmarks", "--list", cwd=CHECKOUT).stdout
    cases, *groups = listed.split("\n\n")
    names = {line.split()[0] for line in cases.splitlines()}
    assert groups
    for group in groups:
        assert set(group.partition(":")[2].split()) <= names
