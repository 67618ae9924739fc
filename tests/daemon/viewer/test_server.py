"""`arrayfs view` as an HTTP server: who gets in, ranges, and what it makes of stored pictures."""

import http.client
import io
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from scripts.browser import viewing
from tests.daemon.viewer import samples
from tests.daemon.viewer.conftest import Viewer
from tests.daemon.viewer.samples import BLOB, VOLUME, encoded, saved
from tests.support.mounts import wait_for
from tests.support.samples import noise


def test_it_listens_on_loopback_only_and_hides_its_token(viewer):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    bound = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{viewer.port:04X}")]
    assert bound == [f"0100007F:{viewer.port:04X}"]
    assert len(viewer.token) >= 32
    assert viewer.token not in Path(f"/proc/{viewer.process.pid}/cmdline").read_text()
    page = viewer.get("")
    assert page.headers["Referrer-Policy"] == "no-referrer"
    assert "Set-Cookie" not in page.headers
    assert "script-src 'self';" in page.headers["Content-Security-Policy"]


def test_nothing_is_served_without_the_token(viewer):
    for start in "", "/x", f"/{viewer.token[:-1]}", f"/{viewer.token}x", "/%ff":
        for path in "/", "/main.js", "/files/files/blob.bin", "/entries/":
            reply = viewer.request(start + path)
            assert (reply.status, reply.body[:22]) == (403, b"open the whole address")
            assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("[::1]:9000", 200),
        ("example.test", 403),
        ("127.0.0.1.example.test", 403),
        ("localhost:80@example.test", 403),
        ("", 403),
    ],
)
def test_the_host_is_checked(viewer, host, status):
    assert viewer.get("entries/", Host=host).status == status


def test_bad_requests_get_a_sentence(viewer):
    for path in "files/../outside.txt", "files/..%2Foutside.txt", "files/a%00", "../site.py":
        reply = viewer.request(f"/{viewer.token}/{path}")
        assert reply.status in (400, 404)
        assert b"not in the source" not in reply.body
    assert viewer.get("files/files/blob.bin", method="PUT").status == 405
    assert b"count must be a whole number" in viewer.get("records/photos@", "count=-1").body
    assert viewer.get("records/vol.zarr@").body.endswith(b"vol.zarr@ is no records")
    assert b"over the viewer's limit" in (
        viewer.get("plane/petabyte.zarr@/slice=0,::1024,::1024").body
    )
    with socket.create_connection(("127.0.0.1", viewer.port), timeout=40) as connection:
        connection.sendall(b"hello\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")
    assert viewer.request(f"/{viewer.token}").headers["Location"] == f"/{viewer.token}/"


@pytest.mark.parametrize(
    ("header", "status", "part"),
    [
        ("bytes=5-9", 206, slice(5, 10)),
        ("bytes=100-", 206, slice(100, None)),
        ("bytes=-7", 206, slice(-7, None)),
        ("bytes=-999999", 206, slice(None)),
        ("bytes=299999-999999", 206, slice(299_999, None)),
        ("bytes=9-5", 200, slice(None)),
        ("bytes=0-1,5-6", 200, slice(None)),
    ],
)
def test_ranges(viewer, header, status, part):
    reply, span = viewer.get("files/files/blob.bin", Range=header), range(len(BLOB))[part]
    assert (reply.status, reply.body) == (status, BLOB[part])
    if status == 206:
        assert reply.headers["Content-Range"] == f"bytes {span[0]}-{span[-1]}/{len(BLOB)}"


def test_ranges_at_the_edges(viewer):
    reply = viewer.get("files/files/blob.bin", Range="bytes=300000-")
    assert (reply.status, reply.headers["Content-Range"]) == (416, "bytes */300000")
    assert viewer.get("files/files/empty.txt").body == b""
    head = viewer.get("files/petabyte.zarr@/data.raw", method="HEAD")
    assert head.headers["Content-Length"] == str(1 << 51)
    assert viewer.get("files/petabyte.zarr@/data.raw", Range="bytes=-2").body == b"\7\0"
    assert len(viewer.get("files/photos@/stream.jsonl").body.splitlines()) == 26


def test_a_range_of_a_changed_file_is_not_joined_to_the_old_one(viewer):
    (file := viewer.root / "changing").write_bytes(b"old old")
    asked = {"Range": "bytes=4-", "If-Range": viewer.get("files/changing").headers["ETag"]}
    assert viewer.get("files/changing", **asked).body == b"old"
    file.write_bytes(b"new newer")
    assert viewer.get("files/changing", **asked).body == b"new newer"


def test_damage_is_never_a_whole_reply(viewer):
    reply = viewer.get("files/torn.zarr@/data.zarr/c/0/0/0")
    assert (reply.status, b"torn.zarr/c/1/0/0" in reply.body) == (500, True)
    (folder := viewer.root / "late.zarr/c/19/0").mkdir(parents=True)
    (folder / "0").write_bytes(b"short")
    metadata = samples.zarr_metadata([20, 1024, 512], [1, 1024, 512])
    (viewer.root / "late.zarr/zarr.json").write_text(metadata)
    with pytest.raises(http.client.IncompleteRead):
        viewer.get("files/late.zarr@/data.raw")


def test_neuroglancers_way_of_reading(viewer):
    import tensorstore

    url = f"{viewer.address}files/vol.zarr@/slice=2:/data.zarr/"
    array = tensorstore.open({"driver": "zarr3", "kvstore": url}).result()
    np.testing.assert_array_equal(array.read().result(), VOLUME[2:])
    store = "files/vol.zarr@/data.zarr"
    preflight, missing = viewer.get(store, method="OPTIONS"), viewer.get(f"{store}/.zarray")
    assert "Range" in preflight.headers["Access-Control-Allow-Headers"]
    assert (missing.status, missing.headers["Access-Control-Allow-Origin"]) == (404, "*")
    assert "Access-Control-Allow-Origin" not in viewer.get("entries/").headers


def test_stored_files_are_inert_and_names_stay_text(viewer):
    page, drawing = viewer.get("files/files/page.html"), viewer.get("files/files/drawing.svg")
    assert page.headers["Content-Type"].startswith("text/plain")
    assert drawing.headers["Content-Disposition"].startswith("attachment")
    for reply in page, drawing, viewer.get("files/<script>"):
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
        assert reply.headers["Content-Security-Policy"].endswith("sandbox")
    odd = viewer.get(f"files/names/{samples.ODD_NAMES[1]}")
    assert (odd.body, odd.headers["X-Extra"]) == (b"text 1", None)
    assert odd.headers["Content-Disposition"].endswith("''a%22b%0D%0AX-Extra%3A%201.bin")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bomb.png", "9000 × 9000 pixels are over the limit"),
        ("larger-bomb.png", "more pixels than the limit"),
        ("cut.png", "cannot be decoded"),
        ("drawing.svg", "is no picture"),
    ],
)
def test_pictures_that_are_refused(viewer, name, words):
    sentence = viewer.get(f"picture/files/{name}").body.decode()
    assert name in sentence
    assert words in sentence


def test_a_phones_picture_is_not_taken_for_a_film(viewer):
    assert viewer.json("about/files/phone.HEIC")["preview"]["kind"] == "image"


def thumbnail(viewer, data, query="side=40"):
    (viewer.root / "picture").write_bytes(data)
    reply = viewer.get("picture/picture", query)
    assert reply.status == 200, reply.body
    size = int(reply.headers["X-Width"]), int(reply.headers["X-Height"])
    return np.asarray(Image.open(io.BytesIO(reply.body))), size


def test_thumbnails(viewer):
    deep = samples.mask().astype("uint16") * 900 + 1000
    floats = np.where(samples.mask(), 0.5, -3).astype("float32")
    floats[30, 40] = np.nan
    for data in encoded(deep), encoded(floats, "TIFF"), saved(floats[None]), saved(deep > 1000):
        pixels, size = thumbnail(viewer, data)
        assert (pixels.shape, size, pixels[0, 0], pixels[0, -1]) == ((30, 40), (80, 60), 0, 255)
    (exif := Image.Exif())[0x0112] = 6
    pixels, size = thumbnail(viewer, encoded(samples.plain(samples.RED), "JPEG", exif=exif))
    assert (pixels.shape, size) == ((40, 30, 3), (60, 80))


def test_masks(viewer):
    classes = samples.mask()
    classes[30:, 40:] = 2
    for data in encoded(classes), encoded(np.dstack([classes] * 3)), saved(classes.astype(int)):
        pixels, _ = thumbnail(viewer, data, "side=40&mask")
        assert [pixels[at][3] for at in [(0, 0), (0, -1), (-1, -1)]] == [0, 255, 255]
        assert len(np.unique(pixels[:, 20:].reshape(-1, 4), axis=0)) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(viewer, encoding):
    text = "a" + "é猫;" * 200 + "\r\n"
    (viewer.root / "table.CSV").write_bytes(text.encode(encoding))
    assert viewer.json("about/table.CSV")["preview"] == {"kind": "text", "text": text, "cut": False}


def test_a_bucket_is_read_only_as_far_as_it_is_shown_and_may_stall(gcs):
    gcs.put_all({"spec.json": b'{"a": "bytes"}', "a.bag": noise(8 << 20)}, "d")
    gcs.put("d/a.idx", (np.arange(1, 9, dtype="<u8") << 20).tobytes())
    with viewing(f"{gcs.source}/d@/slice=2:", *gcs.flags) as running:
        viewer = Viewer(*running)
        assert viewer.address.endswith("/#/d@/slice=2:?enter")
        cells = viewer.json("records/d@", "start=4&count=2")["records"][1]["cells"]
        assert [(cell["kind"], cell["size"]) for cell in cells] == [("binary", 1 << 20)]
        assert gcs.stats()["bytes"] < 10_000
        gcs.log()

        gcs.set(stall=True)
        with viewer.connect() as waiting:
            waiting.request("GET", f"/{viewer.token}/files/d@/records/7/a.bin")
            wait_for(gcs.log, "the request that stalls")
            assert viewer.get("main.js").status == 200
            viewer.process.send_signal(signal.SIGINT)
            assert viewer.process.wait(20) == 0


def test_a_file_as_the_source_and_a_port_in_use(viewer, arrayfs):
    with viewing(viewer.root / "model.safetensors") as running:
        assert running[0].endswith("/#/model.safetensors?enter")
        assert Viewer(*running).json("tensors/model.safetensors@")["total"] == 211
        assert Viewer(*running).token != viewer.token
    refused = arrayfs("view", viewer.root, "--port", viewer.port, check=False)
    assert (refused.returncode, "Address already in use" in refused.stderr) == (1, True)
