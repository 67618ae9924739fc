"""The loopback server keeps no storage class or KMS key, so this looks at the requests."""

import itertools
import json
from urllib.parse import parse_qs, urlsplit

import pytest

from arrayfs.core.native._native import Source
from arrayfs.core.stores.backend import Attempt, Condition, ObjectInfo
from arrayfs.core.stores.cloud import ObjectMetadata, Put
from arrayfs.core.stores.gcs import GcsBackend
from arrayfs.core.stores.uploads import as_upload

KEY = "projects/p/locations/l/keyRings/r/cryptoKeys/k"
ATTRIBUTES = {"storageClass": "NEARLINE", "kmsKeyName": f"{KEY}/cryptoKeyVersions/3"}
SOURCES = {
    "kmsKeyName": as_upload(b"1"),
    "destinationKmsKeyName": ObjectMetadata("old", ObjectInfo(1, "1", 0), "", ATTRIBUTES),
}


class Sent(Exception):
    pass


@pytest.mark.parametrize("parameter", SOURCES)
def test_uploads_and_copies_name_the_storage_class_and_the_key(parameter, monkeypatch):
    def request(method, url, headers, key, attempt, body):
        raise Sent(url, b"".join(itertools.chain(*body.batches)))

    backend = GcsBackend("bucket", "", "http://127.0.0.1:1", True, None)
    monkeypatch.setattr(backend, "request", request)
    session = backend.session(Put("new", SOURCES[parameter], Condition.ANY, "", ATTRIBUTES))
    with pytest.raises(Sent) as caught:
        session.commit(Attempt(Source(1)))
    url, body = caught.value.args
    assert parse_qs(urlsplit(url).query)[parameter] == [KEY]
    resource = json.loads(body[body.index(b"{") : body.rindex(b"}") + 1])
    assert (resource["storageClass"], "kmsKeyName" in resource) == ("NEARLINE", False)
