"""Links: where they are followed, and a target that has changed."""

import errno
import os

import pytest

from arrayfs import DatasetReader, Link, Media, VersionedDataset
from arrayfs.core.base.errors import BadRequest, Damaged, Denied
from arrayfs.core.datasets import links
from arrayfs.daemon.settings import parse_settings, split_mount_options
from arrayfs.daemon.supervisor import config
from tests.core.datasets.support import commit, picture, stored_bytes
from tests.support.mounts import raises_errno
from tests.support.samples import noise

DATA = noise(9000)


@pytest.fixture
def root(tmp_path):
    for folder in "source", "media", "media-private":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.jpg").write_bytes(DATA)
    return tmp_path


def as_written(url):
    """A link as another program might have stored it: nothing has looked at its target."""
    link = Link(url, 0, 10)
    object.__setattr__(link, "_pin", links.digest_of(DATA[:10]))
    return link


def test_a_mount_follows_links_only_into_allowed_places(root, mount):
    rows = {
        0: {"x": Media(Link(root / "source/a.jpg", 10, 20)), "y": picture(0)},
        1: {"x": Media(Link(root / "media/a.jpg")), "y": picture(1)},
    }
    commit(root / "source/d", rows)
    assert stored_bytes(root / "source/d") < len(DATA)
    plain = mount(root / "source")
    assert (plain / "d@/records/0/x.jpg").read_bytes() == DATA[10:30]
    assert (plain / "d@/records/1/y.jpg").read_bytes() == picture(1).data
    assert sorted(os.listdir(plain / "d@/records/1")) == ["x.jpg", "y.jpg"]
    for path in "d@/records/1/x.jpg", "d@/stream.tar":
        with raises_errno(errno.EACCES):
            (plain / path).read_bytes()
    assert f"--allow-links '{root}/media'" in plain.why("d@/records/1/x.jpg")
    allowed = mount(root / "source", "--allow-links", root / "media", "--allow-links", "/nowhere")
    assert (allowed / "d@/records/1/x.jpg").read_bytes() == DATA
    assert DATA in (allowed / "d@/stream.tar").read_bytes()


def test_only_what_really_lies_in_the_place_is_allowed(root):
    (root / "media/out").symlink_to(root / "media-private")
    (root / "source/out.jpg").symlink_to(root / "media-private/a.jpg")
    (root / "media/in.jpg").symlink_to("a.jpg")
    refused = [
        f"{root}/media-private/a.jpg",
        f"{root}/media/../media-private/a.jpg",
        f"file://{root}/media/%2e%2e/media-private/a.jpg",
        f"{root}/media/out/a.jpg",
        f"{root}/source/out.jpg",
        "../media-private/a.jpg",
    ]
    followed = [f"{root}/media/in.jpg", f"file://{root}/media/a.jpg"]
    commit(root / "source/d", {n: {"x": as_written(u)} for n, u in enumerate(refused + followed)})
    reader = DatasetReader(root / "source/d", allow_links=[root / "media"])
    for number in range(len(refused)):
        with pytest.raises(Denied):
            reader[number]
    assert reader[len(refused) :]["x"] == [DATA[:10]] * 2


def test_remote_links(root, gcs):
    gcs.put_all({"open/a b.jpg": DATA, "open-not/a.jpg": DATA})
    access, web = {"endpoint": gcs.url, "anonymous": True}, f"{gcs.url}/{gcs.source[5:]}"
    followed = [Link(f"{gcs.source}/open/a b.jpg", 5), Link(f"{web}/open/a%20b.jpg", 5)]
    refused = [f"{gcs.source}/open-not/a.jpg", f"{gcs.source}/open/../open-not/a.jpg"]
    refused += [f"{web}/open/{step}/open-not/a.jpg" for step in ("..", "%2E%2e", "%252e.", "..;")]
    rows = {n: {"x": link} for n, link in enumerate([*followed, *map(as_written, refused)])}
    commit(root / "source/d", rows, **access)
    places = [f"{gcs.source}/open/", f"{web}/open"]
    reader = DatasetReader(root / "source/d", allow_links=places, **access)
    assert reader[:2]["x"] == [DATA[5:]] * 2
    gcs.log()
    for number in range(2, len(rows)):
        with pytest.raises(Denied):
            reader[number]
    assert gcs.log() == []
    gcs.put("open/a b.jpg", DATA[::-1])
    dataset = VersionedDataset(root / "source/d", allow_links=places, **access)
    assert dataset[0] == {"x": Link(followed[0].url, 5, len(DATA) - 5)}
    for key in 0, 1:
        with pytest.raises(Damaged, match="changed since it was linked"):
            dataset.read(dataset[key]["x"])


@pytest.mark.parametrize("hashed", [True, False])
def test_a_changed_target_is_never_served(root, monkeypatch, hashed):
    monkeypatch.setattr(links, "SMALL_VALUE_BYTES", 1 << 20 if hashed else 0)
    target = root / "source/a.jpg"
    commit(root / "source/d", {0: {"x": Link(target)}})
    status = target.stat()
    target.write_bytes(DATA[::-1])
    os.utime(target, ns=(0, status.st_mtime_ns + (not hashed)))
    with pytest.raises(Damaged, match="changed since it was linked"):
        DatasetReader(root / "source/d")[0]
    target.write_bytes(DATA)
    os.utime(target, ns=(0, 0 if hashed else status.st_mtime_ns))
    assert DatasetReader(root / "source/d")[0] == {"x": DATA}
    target.unlink()
    with pytest.raises(Damaged, match="gone"):
        DatasetReader(root / "source/d")[0]


def test_places_are_a_mount_option_and_a_key_of_the_configuration(tmp_path):
    options = split_mount_options(["allow_links=/a,ttl=0", "allow-links=gs://b/c"])
    assert parse_settings(options).allow_links == ("/a", "gs://b/c")
    file = tmp_path / "arrayfs.toml"
    text = f'[[mount]]\nsource = "{tmp_path}"\nmountpoint = "/mnt/x"\nallow_links = '
    file.write_text(text + '["/a", "gs://b/c"]')
    assert config.load(file).mounts["/mnt/x"].settings.allow_links == ("/a", "gs://b/c")
    file.write_text(text + '"relative"')
    with pytest.raises(BadRequest, match="absolute"):
        config.load(file)
