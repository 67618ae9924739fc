import http.client
import json
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest

from scripts.browser import viewing
from tests.daemon.viewer.samples import write_bucket


class Viewer:
    """A running `arrayfs view`."""

    def __init__(self, address, process, root=None, log=None):
        self.address, self.process, self.root, self.log = address, process, root, log
        parts = urlsplit(address)
        self.port, self.token = parts.port, parts.path.strip("/")

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=40))

    def request(self, target, method="GET", **headers):
        with self.connect() as connection:
            connection.request(
                method, target, headers={k.replace("_", "-"): v for k, v in headers.items()}
            )
            reply = connection.getresponse()
            return SimpleNamespace(status=reply.status, headers=reply.headers, body=reply.read())

    def get(self, path, query="", method="GET", **headers):
        target = f"/{self.token}/{quote(path, errors='surrogateescape')}?{query}"
        return self.request(target, method, **headers)

    def json(self, path, query=""):
        reply = self.get(path, query)
        assert reply.status == 200, reply.body
        return json.loads(reply.body)


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    home = tmp_path_factory.mktemp("viewer")
    write_bucket(root := home / "bucket")
    (home / "outside.txt").write_text("not in the source")
    with (home / "log").open("w") as log, viewing(root, "--ttl", 0, log=log) as running:
        yield (viewer := Viewer(*running, root, home / "log"))
    assert viewer.process.returncode == 0
    assert viewer.token not in viewer.log.read_text()
    assert "Traceback" not in viewer.log.read_text()
