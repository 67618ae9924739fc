"""Keys as a tree: markers, clashes, and keys that cannot be paths."""

import errno
import os

import pytest

from tests.support.mounts import raises_errno, run, wait_for

# "-" and "." sort before "/", so whole pages lie between the file "a" and the folder "a/".
BETWEEN = ["a-1", "a-2", "a-3", "a.1", "a.2", "a.3", "a.4"]
UNUSABLE = ["odd//doubled", "odd/../dots", "odd/./dot", "odd/" + "L" * 256, "odd/" + "é" * 128]


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    gcs = module_gcs
    gcs.set(page_size=3)
    for top in "bare", "marked":
        gcs.put_all({"x/y/z": b"z", "x/w": b"w"}, top)
    gcs.put_all(dict.fromkeys(["marked/", "marked/x/", "marked/x/y/", "hollow/"], b""))
    for top in "listed-first", "looked-up-first", "after-misses":
        gcs.put_all({"a": b"file", "a/b": b"inner", **dict.fromkeys(BETWEEN, b"")}, top)
    gcs.put_all({"a": b"file", "a/": b""}, "only-a-marker")
    gcs.put_all(dict.fromkeys([*UNUSABLE, "/rooted"], b"unusable"))
    gcs.put_all({"!first": b"1", "middle": b"2", "ü-last": b"3"}, "odd")
    gcs.put_all({f"{i:03}": b"%d" % i for i in range(200)}, "many")
    return module_mount(gcs)


def walk(root):
    return sorted((os.path.relpath(at, root), sorted(d), sorted(f)) for at, d, f in os.walk(root))


def test_markers_change_nothing(mnt):
    expected = [(".", ["x"], []), ("x", ["y"], ["w"]), ("x/y", [], ["z"])]
    assert walk(mnt / "bare") == walk(mnt / "marked") == expected


def test_a_lone_marker_is_an_empty_folder(mnt):
    assert os.listdir(mnt / "hollow") == []
    assert "hollow" in os.listdir(mnt)


@pytest.mark.parametrize("top", ["listed-first", "looked-up-first", "after-misses"])
def test_a_folder_wins_over_a_file_on_another_page(mnt, top):
    if top == "after-misses":
        assert not any((mnt / top / f"absent{i}").exists() for i in range(20))
    if top != "listed-first":
        assert (mnt / top / "a").is_dir()
    entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(mnt / top))
    assert entries == [("a", True), *((name, False) for name in BETWEEN)]
    assert (mnt / top / "a/b").read_bytes() == b"inner"


def test_a_marker_wins_over_a_file(mnt):
    assert (mnt / "only-a-marker/a").is_dir()
    assert walk(mnt / "only-a-marker") == [(".", ["a"], []), ("a", [], [])]


def test_unusable_keys_are_logged_and_hide_nothing(mnt):
    assert sorted(os.listdir(mnt / "odd")) == ["!first", "middle", "ü-last"]
    assert (mnt / "odd/ü-last").read_bytes() == b"3"
    assert {"odd", "many"} <= set(os.listdir(mnt))
    assert not {"", "rooted", "dots"} & set(os.listdir(mnt))
    for part in "odd//", "odd/..", "L" * 40:
        assert part in mnt.log()


def test_a_name_over_255_bytes_cannot_be_looked_up(mnt):
    with raises_errno(errno.ENAMETOOLONG, errno.ENOENT):
        (mnt / "odd" / ("L" * 256)).stat()


def test_a_listing_of_many_pages_has_each_name_once(mnt):
    with os.scandir(mnt / "many") as first, os.scandir(mnt / "many") as second:
        pairs = [(one.name, other.name) for one, other in zip(first, second, strict=True)]
    for names in zip(*pairs, strict=True):
        assert sorted(names) == [f"{i:03}" for i in range(200)]


def test_more_names_than_inodes_are_kept(local, mount):
    count = 50_000
    (local.root / "first").touch()
    for number in range(count):
        os.link(local.root / "first", local.root / f"{number:05}")
    mnt = mount(local, "--memory=64M")  # With more, the table would grow.
    entries = list(os.scandir(mnt.path))
    assert len({entry.name for entry in entries}) == len(entries) == count + 1
    assert all(entry.is_file() and entry.inode() for entry in entries)
    assert entries[0].stat().st_size == entries[-1].stat().st_size == 0
    run("fusermount3", "-u", mnt.path)
    wait_for(lambda: "unmounted" in mnt.log(), "the process to end")
    assert "Traceback" not in mnt.log()
