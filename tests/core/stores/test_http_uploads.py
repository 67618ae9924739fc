"""The bodies of single requests, and that libcurl never repeats a change by itself."""

import itertools
import threading
from contextlib import contextmanager

import pytest

from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.native._native import Source
from arrayfs.core.stores import http_client
from arrayfs.core.stores.backend import Attempt, NotApplied, Transient
from arrayfs.core.stores.cloud import Payload
from arrayfs.core.stores.uploads import Body, FileUpload, as_upload
from tests.support.proxy import proxying, status
from tests.support.samples import noise


@contextmanager
def server(handle):
    """Gives a function that makes one request, and returns its attempt."""
    with proxying("") as proxy:
        proxy.handle, source = handle, Source(20)
        http_client.configure(source, proxy.url)

        def request(method, body=None):
            attempt = Attempt(source)
            assert http_client.request(method, proxy.url, {}, attempt, body=body).status == 200
            return attempt

        yield request


@pytest.mark.parametrize(
    ("method", "data"),
    [*itertools.product(["PUT", "POST", "DELETE"], [b"data", b""]), ("DELETE", None)],
)
def test_a_change_is_not_sent_again_when_a_reused_connection_dies(method, data):
    seen = []

    def hang_up_on_the_second(exchange):
        seen.append((exchange.method, threading.current_thread()))
        return None if len(seen) == 2 else status(200)

    with server(hang_up_on_the_second) as request:
        request("GET")
        with pytest.raises(Transient) as caught:
            request(method, None if data is None else Body.of(data))
        request("GET")
    assert not isinstance(caught.value, NotApplied)
    assert [method for method, _ in seen] == ["GET", method, "GET"]
    assert seen[0][1] is seen[1][1]  # The server has a thread for each connection.


@pytest.mark.parametrize("size", [0, 1, 128 << 10, (3 << 20) + 5])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_body_arrives_whole_between_its_head_and_tail(size, in_file, tmp_path):
    data, bodies = noise(size), []
    (tmp_path / "data").write_bytes(data)
    with (
        open(tmp_path / "data", "rb") as file,
        server(lambda exchange: bodies.append(exchange.body) or status(200)) as request,
    ):
        parts = [data[:1], b"", data[1:1000], data[1000:]]
        payload = Payload(FileUpload(file.fileno()) if in_file else as_upload(parts), range(size))
        attempts = [request("PUT", payload.to_send(skip, b"<", b">")) for skip in range(4)]
    assert bodies == [b"<" + data[skip:] + b">" for skip in range(4)]
    progressed = [bool(attempt.last_progress) for attempt in attempts]
    assert progressed == [size > 1 << 20] * 3 + [False]


def test_a_body_that_ends_early_is_not_completed(tmp_path):
    bodies = []
    (tmp_path / "data").write_bytes(bytes(2 << 20))
    with open(tmp_path / "data", "rb") as file, server(bodies.append) as request:
        payload = Payload(FileUpload(file.fileno(), 3 << 20), range(3 << 20))
        with pytest.raises(StoreFailed, match="ends at byte"):
            request("PUT", payload.to_send())
        with pytest.raises(ValueError, match="stated size"):
            request("PUT", Body(10, iter([(b"short",)])))
    assert not bodies
