"""Record datasets and their views as sources."""

import granular
import numpy as np
import pytest

import arrayfs
from arrayfs import Box, Link, Media
from arrayfs.core.base.errors import ArrayfsError
from tests.core.api.datasets.sources.support import Read

SPEC = {"id": "int", "image": "png", "name": "utf8", "pose": "array", "raw": "bytes"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("records")
    with granular.DatasetWriter(root / "train", SPEC, granular.encoders | {"png": bytes}) as writer:
        for n in range(30):
            row = {"id": n, "image": b"png%d" % n, "name": f"{n:03}", "raw": b"\0" * n}
            writer.append(row | {"pose": np.full(2, n, "float32")})
    return root


def test_values_keep_their_types(root):
    read = Read(root / "train")
    assert (read.total, read.keys) == (30, [None] * 30)
    for n, row in enumerate(read.rows):
        np.testing.assert_array_equal(row.pop("pose"), np.full(2, n, "float32"), strict=True)
        image = Media(b"png%d" % n, "png")
        assert row == {"id": n, "image": image, "name": f"{n:03}", "raw": b"\0" * n}


def test_views_here_and_in_a_mount(root, mount):
    order = np.random.default_rng([1, 0]).permutation(30)[:5]
    for place in (root, mount(str(root)).path):
        read = Read(f"{place}/train@/shuffle=1/slice=:5/select=name", key="name")
        assert read.pairs == [(f"{n:03}", {"name": f"{n:03}"}) for n in order]
    with pytest.raises(ArrayfsError, match="not a record dataset"):
        Read(f"{root}/train@/columns/id")


def test_links_point_into_the_bags(root):
    row = Read(root / "train", link=True).rows[12]
    link = row["image"].data
    assert (row["name"], type(row["raw"])) == ("012", Link)
    with open(link.url, "rb") as file:
        assert file.read()[link.offset :][: link.size] == b"png12"


def test_a_version_keeps_its_keys_and_values(tmp_path):
    (tmp_path / "far.jpg").write_bytes(b"far")
    views = {"left": Media(b"l" * 999, "png", mask=True), "right": Media(b"r", "png")}
    rows = {
        7: {"views": views, "boxes": [Box(1, 2, 3, 4, "cat")]},
        "007": {"far": Media(Link(str(tmp_path / "far.jpg"), 0, 3)), "n": 2**70},
    }
    with arrayfs.VersionedDataset(tmp_path / "pets", create=True) as pets:
        for key, row in rows.items():
            pets[key] = row
        pets.commit()
        del pets[7]
        pets.commit()
    assert Read(tmp_path / "pets").keys == ["007"]
    assert Read(tmp_path / "pets@v0").by_key == rows
    assert Read(tmp_path / "pets@/version=v0/slice=:1/select=views%2Fleft").pairs == [
        (7, {"views": {"left": views["left"]}})
    ]
