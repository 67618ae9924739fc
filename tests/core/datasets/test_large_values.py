"""Values that are too large to be checked in one piece."""

import errno
import os
import random

import pytest

from arrayfs import Media, VersionedDataset
from tests.support.mounts import raises_errno

LARGE = random.Random(0).randbytes(6 << 20)


@pytest.fixture
def root(tmp_path, mount):
    for name in "good", "bad":
        with VersionedDataset(tmp_path / "source" / name, create=True) as dataset:
            dataset.append({"clip": Media(LARGE, "mp4")})
            dataset.commit()
            dataset.append({"frames": [Media(LARGE[n : n + (3 << 20)], "jpg") for n in range(10)]})
            dataset.commit()
    for volume in (tmp_path / "source/bad/volumes").iterdir():
        volume.write_bytes(volume.read_bytes().replace(LARGE[999:1009], bytes(10)))
    return mount(str(tmp_path / "source")).path


def test_reading_all_of_a_large_value_checks_it(root):
    assert (root / "good@/records/0/clip.mp4").read_bytes() == LARGE
    with raises_errno(errno.EIO):
        (root / "bad@/records/0/clip.mp4").read_bytes()


def test_so_does_reading_it_backwards(root):
    with raises_errno(errno.EIO), open(root / "bad@/records/0/clip.mp4", "rb") as file:
        for offset in reversed(range(0, len(LARGE), 1 << 16)):
            os.pread(file.fileno(), 1 << 16, offset)


@pytest.mark.parametrize("view", ["slice=:1", "slice=1:"])
def test_so_does_a_tar(root, view):
    assert LARGE[: 3 << 20] in (root / "good@" / view / "stream.tar").read_bytes()
    with raises_errno(errno.EIO):
        (root / "bad@" / view / "stream.tar").read_bytes()
