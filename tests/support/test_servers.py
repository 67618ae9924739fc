"""The test servers against real clients, so that passing on them means something."""

import gzip
import os
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
import tensorstore as ts
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from gcsfs.core import GCSFileSystem

from scripts.fakestore import Server, Storage
from tests.support.mounts import wait_for
from tests.support.samples import noise, ramp, zarr_objects


def client(bucket, token="anon"):
    return GCSFileSystem("tests", token=token, endpoint_url=bucket.url, skip_instance_cache=True)


def get(url, **headers):
    request = Request(url, headers={k.replace("_", "-"): v for k, v in headers.items()})
    try:
        reply = urlopen(request, timeout=30)
    except HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers, reply.read()


@pytest.fixture
def gcs(module_gcs):
    yield module_gcs
    module_gcs.reset()


def test_listings_of_disk_and_memory_match_a_model(tmp_path):
    on_disk = ["a.txt", "a/b", "a/c/d", "a/c/e", "a0", "z/y"]
    in_memory = ["a", "a/", "a//b", "a/../b", "a/b", "a/c/", "m/n"]
    storage = Storage(tmp_path)
    for name in on_disk:
        (tmp_path / "b" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "b" / name).touch()
    for name in in_memory:
        storage.put("b", name, b"")
    names = sorted({*on_disk, *in_memory})
    for prefix in ["", "a", "a/", "a//", "a/c", "a/c/", "a/../", "q/"]:
        for start in ["", *names, "a/c/f", "z/z"]:
            chosen = [n for n in names if n.startswith(prefix) and n >= start]
            folded = {prefix + "".join(n[len(prefix) :].partition("/")[:2]) for n in chosen}
            assert storage.names("b", prefix, start, 99, fold=False) == chosen
            assert storage.names("b", prefix, start, 99, fold=True) == sorted(folded)


def test_a_folder_is_scanned_once_until_it_changes(tmp_path, monkeypatch):
    (tmp_path / "b").mkdir()
    for name in "pqr":
        (tmp_path / "b" / name).touch()
    time.sleep(0.05)
    storage, scans, scandir = Storage(tmp_path), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    assert [storage.names("b", "", start, 1, fold=True)[0] for start in "pqr"] == list("pqr")
    assert len(scans) == 1
    (tmp_path / "b/s").touch()
    assert storage.names("b", "", "r", 9, fold=True) == ["r", "s"]


def test_gcsfs_follows_pages_and_reads_ranges(gcs):
    gcs.put_all({f"{i}": noise(100, i) for i in range(7)}, "paged")
    gcs.set(page_size=2)
    gcs.stats()
    assert len(client(gcs).ls(f"{gcs.bucket}/paged")) == 7
    assert gcs.stats()["lists"] == 4
    assert client(gcs).cat_file(f"{gcs.bucket}/paged/3", 10, 20) == noise(100, 3)[10:20]
    assert gcs.log()[-1] == ("read", "paged/3", "bytes=10-19", gcs.bucket)


def test_zarr_and_tensorstore_read_a_sharded_array(gcs):
    values = ramp((20, 30))
    gcs.put_all(zarr_objects(values, (5, 5), shards=(10, 10)), "a.zarr")
    fs = AsyncFileSystemWrapper(client(gcs), asynchronous=True)
    store = zarr.storage.FsspecStore(fs, read_only=True, path=f"{gcs.bucket}/a.zarr")
    np.testing.assert_array_equal(zarr.open_array(store, mode="r")[3:12], values[3:12])
    # Over plain HTTP, because TensorStore's GCS driver searches for credentials.
    array = ts.open({"driver": "zarr3", "kvstore": f"{gcs.http_source}/a.zarr/"}).result()
    np.testing.assert_array_equal(array[3:12].read().result(), values[3:12])


def test_generations_and_preconditions(gcs):
    old, new = gcs.put("versioned", b"old"), gcs.put("versioned", b"new")
    url = f"{gcs.url}/download/storage/v1/b/{gcs.bucket}/o/versioned?alt=media"
    assert get(f"{url}&generation={old}")[0] == 404
    assert get(f"{url}&ifGenerationMatch={old}")[0] == 412
    assert get(url, If_Match=f'"{old}"')[0] == 412
    assert get(f"{url}&ifGenerationNotMatch={new}")[0] == 304
    assert get(url, If_None_Match=f'"{new}"')[0] == 304
    assert get(url, If_None_Match=f'"{old}"', Range="bytes=-2")[::2] == (206, b"ew")
    assert get(url, Range="bytes=3-")[0] == 416
    gcs.delete("versioned")
    assert get(url)[0] == 404


def test_gzip_is_transcoded_unless_accepted(gcs):
    stored = gzip.compress(b"text" * 99)
    gcs.put("packed", stored, encoding="gzip")
    url = f"{gcs.http_source}/packed"
    status, headers, body = get(url, Range="bytes=2-5", Accept_Encoding="gzip")
    assert (status, headers["Content-Encoding"], body) == (206, "gzip", stored[2:6])
    status, headers, body = get(url, Range="bytes=2-5")
    assert (status, headers["Content-Length"], body) == (200, None, b"text" * 99)
    assert headers["x-goog-stored-content-encoding"] == "gzip"


def test_faults(gcs):
    gcs.put_all({"hit": b"0123", "spared": b"4567"})
    hit, spared = f"{gcs.http_source}/hit", f"{gcs.http_source}/spared"
    with gcs.faults(status=403, match="^hit$"):
        assert (get(hit)[0], get(spared)[0]) == (403, 200)
    with gcs.faults(ignore_range=True):
        assert get(hit, Range="bytes=1-2")[::2] == (200, b"0123")
    with gcs.faults(cut=1), pytest.raises(IncompleteRead):
        get(hit)
    with gcs.faults(deny_listing=True):
        assert (get(f"{gcs.url}/storage/v1/b/{gcs.bucket}/o")[0], get(hit)[0]) == (403, 200)
    assert b"The specified bucket does not exist." in get(f"{gcs.url}/storage/v1/b/absent/o")[2]


@pytest.mark.parametrize("stall", ["stall", "stall_body"])
def test_a_stalled_request_is_answered_once_released(stall):
    with Server(**{stall: True}) as server, ThreadPoolExecutor() as pool:
        server.storage.put("b", "key", b"0123")
        reply = pool.submit(get, f"{server.url}/b/key")
        wait_for(server.log, "the request")
        time.sleep(0.1)
        was_done = reply.done()
        server.reset()
        assert not was_done
        assert reply.result()[2] == b"0123"


def test_a_service_account_gets_the_required_token(gcs):
    gcs.put("private", b"secret")
    key = gcs.require_token()
    assert get(f"{gcs.http_source}/private")[0] == 401
    assert client(gcs, str(key)).cat_file(f"{gcs.bucket}/private") == b"secret"


def test_emulator(emulator):
    objects = {"a/b": noise(100_000), "a/empty": b"", "a/b c+%20é#?": b"line\r\n\n"}
    emulator.put_all(objects | {"a/gone": b"0"})
    emulator.delete("a/gone")
    fs, top = client(emulator), emulator.bucket
    assert fs.find(top) == sorted(f"{top}/{key}" for key in objects)
    assert {key: fs.cat_file(f"{top}/{key}") for key in objects} == objects
    assert fs.cat_file(f"{top}/a/b", 5, 9) == objects["a/b"][5:9]


def test_s3_refuses_unsigned_reads_of_private_objects(s3):
    s3.put("private", b"0")
    s3.put("public", b"1", public=True)
    assert s3.client.get_object(Bucket=s3.bucket, Key="private")["Body"].read() == b"0"
    assert [get(f"{s3.url}/{s3.bucket}/{key}")[0] for key in ("private", "public")] == [403, 200]


def test_plain_http_ignores_range(plain_http):
    plain_http.put("a/b", b"0123")
    assert get(f"{plain_http.url}/a/b", Range="bytes=1-2")[::2] == (200, b"0123")
