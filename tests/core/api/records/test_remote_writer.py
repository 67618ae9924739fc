"""`DatasetWriter` in a bucket. It must store the very files that it writes to a local folder."""

import os
from contextlib import suppress

import pytest

from arrayfs import BadRequest, Changed, DatasetReader, DatasetWriter, Denied, ReadOnly
from arrayfs.core.api import blocking
from arrayfs.core.stores.sources import Access
from tests.support.proxy import proxying, status

SPECS = {"split": {"id": "int", "a/text": "utf8"}, "refs": {"id": "int", "words": "utf8[]"}}


def record(spec, number, run=""):
    text = f"{run}{number}" * number
    return {
        "id": number,
        **({"words": [text] * (number % 3)} if "words" in spec else {"a/text": text}),
    }


def fill(url, spec, stop, run="", **options):
    with DatasetWriter(url, spec, **options) as writer:
        for number in range(kept := len(writer), stop):
            writer.append(record(spec, number, run))
            if number == 1:
                writer.flush()
    return kept


def records(url, **options):
    reader = DatasetReader(url, **options)
    return [reader[number] for number in range(len(reader))]


@pytest.fixture
def where(module_gcs):
    return f"{module_gcs.source}/{os.urandom(4).hex()}", {
        "anonymous": True,
        "endpoint": module_gcs.url,
    }


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize(("kind", "shardlen"), [("module_gcs", None), ("module_gcs", 3), ("s3", 3)])
def test_a_resumed_dataset_has_the_bytes_of_a_local_one(
    request, kind, shardlen, spec, tmp_path, monkeypatch
):
    bucket = request.getfixturevalue(kind)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    url, access = f"{bucket.source}/{os.urandom(4).hex()}", Access(kind != "s3", bucket.url)
    for stop in 4, 7:
        fill(url, spec, stop, shardlen=shardlen, anonymous=access.anonymous, endpoint=bucket.url)
    fill(tmp_path, spec, 7, shardlen=shardlen)

    async def download(prefix=""):
        store, found = blocking.runtime().bucket(url, access).store, {}
        page = await store.list(prefix)
        for name in page.objects:
            found[prefix + name] = bytes((await store.read(prefix + name)).data)
        for name in page.folders:
            found |= await download(f"{prefix}{name}/")
        return found

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    local = {str(path.relative_to(tmp_path)): path.read_bytes() for path in files}
    assert blocking.runtime().run(download) == local


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.filterwarnings("ignore:.*(writer|shards|bags)")
def test_a_writer_that_is_stopped_midway_is_resumed(module_gcs, spec, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    direct = {"anonymous": True, "endpoint": module_gcs.url}
    with proxying(module_gcs.url) as proxy:
        for allowed in range(1, 100, 2):
            left = [None] * allowed

            def handle(exchange, left=left):
                try:
                    exchange.changes and left.pop()
                except IndexError:
                    return status(403)
                return exchange.forward()

            proxy.handle, url = handle, f"{module_gcs.source}/{os.urandom(4).hex()}"
            with suppress(Denied):
                fill(url, spec, 3, "first", anonymous=True, endpoint=proxy.url)
                break
            kept = fill(url, spec, 4, "second", **direct)
            runs = ["first"] * kept + ["second"] * (4 - kept)
            assert records(url, **direct) == [record(spec, *each) for each in enumerate(runs)]
    assert kept >= 2, "what was flushed is lost"


def test_finished_shards_are_counted_and_not_downloaded(where, module_gcs):
    (url, options), spec = where, {"blob": "bytes"}
    with DatasetWriter(url, spec, shardlen=1, **options) as writer:
        for _ in range(2):
            writer.append({"blob": bytes(300_000)})
    module_gcs.stats()
    with DatasetWriter(url, spec, shardlen=1, **options) as writer:
        assert len(writer) == 2
    assert module_gcs.stats()["bytes"] < 100_000


def test_the_second_writer_of_a_shard_fails_and_keeps_its_records(where, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (url, options), spec = where, SPECS["split"]
    second = DatasetWriter(url, spec, **options)
    second.append(record(spec, 5))
    fill(url, spec, 2, **options)
    with pytest.raises(Changed, match="another writer") as caught:
        second.close()
    assert records(url, **options) == [record(spec, 0), record(spec, 1)]
    (kept,) = tmp_path.iterdir()
    assert str(kept) in caught.value.__notes__[0]
    assert records(kept) == [record(spec, 5)]


def test_what_cannot_be_resumed_is_refused(where):
    url, options = where
    fill(url, SPECS["split"], 1, **options)
    with pytest.raises(BadRequest, match=f"{url}/spec.json: the dataset has the spec"):
        DatasetWriter(url, SPECS["refs"], **options)
    with pytest.raises(BadRequest, match="not sharded"):
        DatasetWriter(url, SPECS["split"], shardlen=2, **options)
    with pytest.raises(ReadOnly):
        DatasetWriter("http://127.0.0.1:1/x", SPECS["split"])


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.filterwarnings("ignore:.*(writer|shards|bags)")
def test_an_upload_that_another_writer_resumes_cannot_finish(where, spec, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (url, options), others = where, []
    with proxying(options["endpoint"]) as proxy:
        first = DatasetWriter(url, spec, anonymous=True, endpoint=proxy.url)
        first.append(record(spec, 1))
        first.flush()
        first.append(record(spec, 2, "first"))

        def resume(exchange):
            others.append(DatasetWriter(url, spec, **options))
            return exchange.forward()

        proxy.once(resume, lambda exchange: exchange.changes and ".idx" in exchange.path)
        with pytest.raises(Changed):
            first.flush()
        with pytest.raises(Changed):
            first.close()
    assert records(url, **options) == [record(spec, 1)]
    with others[0] as second:
        second.append(record(spec, 5, "second"))
    assert records(url, **options) == [record(spec, 1), record(spec, 5, "second")]
