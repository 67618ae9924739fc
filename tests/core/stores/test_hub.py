"""`hf://`, against a look-alike on loopback, and against the hub if it can be reached."""

import json
import re
import sys
import threading
import urllib.request
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pytest
import safetensors.numpy

from arrayfs.core.base.errors import BadRequest, Denied, NotFound, StoreFailed
from arrayfs.core.io.connect import connect
from arrayfs.core.runtime.engine import open_engine
from arrayfs.core.stores.sources import Access, open_backend, split_location
from tests.core.stores.test_http import head, scripted
from tests.support.inprocess import open_paths
from tests.support.mounts import run
from tests.support.proxy import page, proxying, redirect

FIRST, SECOND = "a" * 40, "b" * 40
WEIGHT = np.arange(300_000, dtype="float32")
FILES = {"model.safetensors": safetensors.numpy.save({"w": WEIGHT}), "é #?.txt": b"one"}
FILES |= {"sub/deep/x": b"x", "sub.txt": b"", "sub/y": b"y"}
GPT2 = "https://huggingface.co/openai-community/gpt2/resolve/main/model.safetensors"


class Hub:
    """Lists two names a page, and redirects downloads to signed links on another port."""

    def __init__(self):
        self.commits = {FIRST: FILES, SECOND: {"é #?.txt": b"two"}}
        self.refs = {"main": FIRST, "refs/pr/1": SECOND}
        self.token, self.signature, self.log = None, 0, []

    def answer(self, target, headers):
        url = urlsplit(target)
        path, query = unquote(url.path), parse_qs(url.query)
        self.log.append((path, headers.get("Authorization")))
        if found := re.fullmatch(r"/cdn/(\d+)/(\w+)/(.*)", path):
            if int(found[1]) != self.signature:
                return 403, {}, b""
            data = self.commits[found[2]][found[3]]
            start, last = re.findall(r"\d+", headers.get("Range", f"0-{len(data)}"))
            part = range(len(data))[int(start) : int(last) + 1]
            stated = {"Content-Range": f"bytes {part[0]}-{part[-1]}/{len(data)}"}
            return 206, stated, data[part.start : part.stop]
        if self.token and headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if found := re.fullmatch(r"/api/(?:models|datasets)/org/repo/revision/(.*)", path):
            if (sha := self.refs.get(found[1], found[1])) not in self.commits:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            return 200, {}, json.dumps({"sha": sha}).encode()
        found = re.fullmatch(r".*/org/repo/(tree|resolve)/(\w+)/?(.*)", path)
        if not found or found[2] not in self.commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        files, name = self.commits[found[2]], found[3]
        if found[1] == "resolve" and name in files:
            link = f"{self.cdn}/cdn/{self.signature}/{found[2]}/{quote(name)}"
            return 302, {"Location": link}, b""
        items, prefix = {}, name and name + "/"
        for key in (key for key in files if found[1] == "tree" and key.startswith(prefix)):
            leaf, slash, _ = key[len(prefix) :].partition("/")
            kind = "directory" if slash else "file"
            items[leaf] = {"type": kind, "path": prefix + leaf, "size": len(files[key])}
        if not items:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        at = int(query.get("cursor", [0])[0])
        link = {"Link": f'<{self.url}{url.path}?cursor={at + 2}>; rel="next"'}
        page = json.dumps(list(items.values())[at : at + 2]).encode()
        return 200, link if at + 2 < len(items) else {}, page

    @contextmanager
    def serve(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = answer(self.path, self.headers)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    def open(self, source="hf://org/repo", **access):
        return open_paths(open_backend(source, Access(endpoint=self.url, **access)), ttl=0)


@pytest.fixture
def hub():
    hub = Hub()
    with ExitStack() as stack:
        hub.url, hub.cdn = (stack.enter_context(hub.serve()) for _ in range(2))
        yield hub


async def test_two_commits_of_one_branch_share_no_cached_bytes(hub):
    async with open_engine(64 << 20) as engine:
        for hub.refs["main"], expected in (FIRST, b"one"), (SECOND, b"two"):
            backend = open_backend("hf://org/repo", Access(True, hub.url))
            folder = connect(engine, backend, ttl=60, timeout=10).folder("", 0)
            assert (await folder.read("é #?.txt", limit=3)).data == expected


async def test_it_stays_at_its_commit(hub):
    async with hub.open() as paths:
        assert await paths.list() == ["model.safetensors", "sub", "sub.txt", "é #?.txt"]
        hub.refs["main"] = SECOND
        assert await paths.read("é #?.txt") == b"one"
        assert await paths.read("sub/deep/x") == b"x"
        np.testing.assert_array_equal(await paths.load("@/w"), WEIGHT)
        for missing in ("nothing", "sub/nothing"):
            with pytest.raises(NotFound):
                await paths.node(missing)
        folder = paths.bucket.folder("", 0)
        assert await folder.read("nothing", limit=9) is None
        del hub.commits[FIRST]
        with pytest.raises(StoreFailed):  # Not None, which would be a chunk's fill value.
            await folder.read("sub/y", limit=9)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("hf://org/repo@refs/pr/1", ["é #?.txt"]),
        ("hf://org/repo@refs%2Fpr%2F1/", ["é #?.txt"]),
        (f"hf://datasets/org/repo@{FIRST}/sub", ["deep", "y"]),
    ],
)
async def test_revisions_and_subfolders(hub, source, names):
    async with hub.open(source) as paths:
        assert await paths.list() == names


async def test_a_link_is_used_again_and_renewed_and_never_sees_the_token(hub, monkeypatch):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    async with hub.open() as paths:
        file = (await paths.node("model.safetensors")).file()
        for offset in (0, 300_000, 600_000, 900_000):
            hub.signature = int(offset == 900_000)
            assert await file.read(offset, 9) == FILES["model.safetensors"][offset : offset + 9]
    assert sum("/resolve/" in path for path, _ in hub.log) == 2
    assert {login for path, login in hub.log if path.startswith("/cdn")} == {None}


async def test_where_the_token_comes_from(hub, tmp_path, monkeypatch):
    hub.token = "hf_secret"
    (tmp_path / "token").write_text("hf_secret\n")
    async with hub.open(credentials=str(tmp_path / "token")) as paths:
        assert await paths.list()
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    async with hub.open() as paths:
        assert await paths.list()
    async with hub.open(anonymous=True) as paths:
        with pytest.raises(Denied, match="set HF_TOKEN"):
            await paths.list()


@pytest.mark.parametrize("fault", ["404", "login"])
async def test_a_proxy_cannot_make_a_file_absent_or_replace_it(hub, fault):
    def in_front(exchange):
        if fault == "404":
            return page(404)
        return page(200) if exchange.path == "/login" else redirect("/login")

    with proxying(hub.url) as proxy:
        async with open_paths(open_backend("hf://org/repo", Access(True, proxy.url))) as paths:
            await paths.list()
            proxy.handle = in_front
            for key in "é #?.txt", "sub/y":
                with pytest.raises(StoreFailed):
                    await paths.bucket.folder("", 0).read(key, limit=99)


async def test_the_token_does_not_cross_a_network_in_clear(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with scripted([head(401, "Content-Length: 0")]) as (proxy, requests):
        monkeypatch.setenv("http_proxy", proxy)  # So the name below is never looked up.
        monkeypatch.setenv("no_proxy", "")
        backend = open_backend("hf://org/repo", Access(endpoint="http://mirror.invalid"))
        async with open_paths(backend) as paths:
            with pytest.raises(Denied, match="plain http"):
                await paths.list()
    assert "hf_secret" not in "".join(requests)


def test_locations():
    assert split_location("hf://org/repo") == ("hf://org/repo/", [])
    assert split_location("hf://org/repo@") == ("hf://org/repo/", ["@"])
    assert split_location("hf://org/repo@v1/d/m@/w") == ("hf://org/repo@v1/d", ["m@", "w"])
    with pytest.raises(BadRequest, match="hf://org/repo"):
        split_location("hf://gpt2")


def test_a_mount_serves_the_plain_files_or_says_why_not(hub, mount):
    env = {"HF_ENDPOINT": hub.url}
    path = mount("hf://org/repo", env=env) / "model.safetensors"
    # In a process of its own: a page fault would hold the GIL, which the look-alike needs.
    load = "import sys, safetensors.numpy as s; print(s.load_file(sys.argv[1])['w'].sum(dtype=int))"
    assert int(run(sys.executable, "-c", load, path).stdout) == WEIGHT.sum(dtype=int)
    assert "no such revision" in mount.refused("hf://org/repo@v9", env=env)


def fetch_gpt2(start, size):
    request = urllib.request.Request(GPT2, headers={"Range": f"bytes={start}-{start + size - 1}"})
    with urllib.request.urlopen(request, timeout=10) as reply:
        return reply.read(size)


def test_the_real_hub(mount):
    try:
        length = int.from_bytes(fetch_gpt2(0, 8), "little")
    except OSError as error:
        pytest.skip(f"huggingface.co cannot be reached: {error}")
    start, _ = json.loads(fetch_gpt2(8, length))["wte.weight"]["data_offsets"]
    mnt = mount("hf://openai-community/gpt2", "--anonymous")
    assert json.loads((mnt / "config.json").read_text())["model_type"] == "gpt2"
    weight = np.load(mnt / "model.safetensors@/wte.weight/data.npy", mmap_mode="r")
    assert weight.shape == (50257, 768)
    assert weight[50_000].tobytes() == fetch_gpt2(8 + length + start + 50_000 * 3072, 3072)
