"""Objects as files: their bytes, their attributes, and the tools that trust those."""

import errno
import io
import mmap
import os
import stat
import sys
import tarfile

import pytest

from tests.support.mounts import mount_options, raises_errno, run
from tests.support.samples import noise

UPDATED = 1_600_000_000.25
LARGE = noise((20 << 20) + 123)
SMALL = {
    "empty": b"",
    "notes.txt": b"hello\n",
    "deep/er/page": noise(4096, 1),
    "deep/er/odd": noise(300_001, 2),
    "names/with space & é漢%2F#?+.txt": b"quoted",
    "names/slice=0:1": b"not a view",
    "names/" + "n" * 255: b"longest",
}


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    for key, data in {**{f"small/{k}": v for k, v in SMALL.items()}, "large": LARGE}.items():
        module_gcs.put(key, data, updated=UPDATED)
    module_gcs.put("mapped", LARGE)
    module_gcs.put("scattered", LARGE)
    return module_mount(module_gcs)


def tree(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_the_tree_is_the_bucket(mnt):
    assert sorted(os.listdir(mnt)) == ["large", "mapped", "scattered", "small"]
    assert tree(mnt / "small") == SMALL


def test_a_large_file_reads_whole(mnt):
    assert (mnt / "large").read_bytes() == LARGE


def test_reads_at_any_offset(mnt):
    size = len(LARGE)
    with open(mnt / "scattered", "rb", buffering=0) as file:
        for offset in size - 7, 9 << 20, (8 << 20) - 1, 0, size, size + 4096, 1_234_567:
            assert os.pread(file.fileno(), 200_000, offset) == LARGE[offset : offset + 200_000]


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY], ids=["shared", "private"])
@pytest.mark.parametrize("name", ["mapped", "small/notes.txt"])
def test_mmap(mnt, name, access):
    data = LARGE if name == "mapped" else SMALL["notes.txt"]
    # A failed page fault would kill this process, so another one takes it.
    script = (
        "import mmap, sys; file = open(sys.argv[1], 'rb');"
        f"mapped = mmap.mmap(file.fileno(), 0, access={access});"
        "sys.stdout.buffer.write(mapped[-5:] + mapped[::999_983])"
    )
    result = run(sys.executable, "-c", script, mnt / name, text=False)
    assert result.stdout == data[-5:] + data[::999_983]


def test_sizes_times_and_blocks(mnt):
    for key, data in SMALL.items():
        found = (mnt / "small" / key).stat()
        assert stat.S_ISREG(found.st_mode)
        assert found.st_size == len(data)
        assert found.st_mtime == pytest.approx(UPDATED, abs=0.001, rel=0)
        assert found.st_blocks * 512 >= len(data)


def test_files_belong_to_the_mounter(mnt):
    for path in mnt.path, mnt / "small", mnt / "large":
        assert (path.stat().st_uid, path.stat().st_gid) == (os.getuid(), os.getgid())


def test_listing_and_lookup_give_the_same_distinct_inodes(mnt):
    listed = {entry.name: entry.inode() for entry in os.scandir(mnt / "small")}
    assert listed == {name: (mnt / "small" / name).stat().st_ino for name in listed}
    assert len(set(listed.values())) == 4


def test_statfs(mnt):
    found = os.statvfs(mnt)
    assert found.f_namemax == 255
    assert found.f_bsize > 0
    assert str(mnt) in run("df", mnt).stdout


def test_sparse_aware_tar_keeps_the_bytes(mnt):
    archive = run("tar", "-cS", "-C", mnt / "small", ".", text=False).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {m.name.removeprefix("./"): tar.extractfile(m).read() for m in tar if m.isfile()}
    assert files == SMALL


def test_cp_and_find_work_as_on_a_copy(mnt, tmp_path):
    run("cp", "-r", "--no-preserve=mode", mnt / "small", tmp_path / "copy")
    assert tree(tmp_path / "copy") == SMALL
    found = run("find", mnt / "small", "-type", "f", "-printf", r"%P\n").stdout
    assert sorted(found.splitlines()) == sorted(SMALL)


@pytest.mark.parametrize(
    ("path", "number"),
    [
        ("absent", errno.ENOENT),
        ("small/note", errno.ENOENT),
        ("small/dee", errno.ENOENT),
        ("small/notes.txt/below", errno.ENOTDIR),
        ("small", errno.EISDIR),
    ],
)
def test_what_is_not_a_file(mnt, path, number):
    with raises_errno(number):
        (mnt / path).read_bytes()


CHANGES = {
    "create": lambda folder: (folder / "new").write_bytes(b"x"),
    "overwrite": lambda folder: (folder / "notes.txt").write_bytes(b"x"),
    "update": lambda folder: (folder / "notes.txt").open("r+b"),
    "truncate": lambda folder: os.truncate(folder / "notes.txt", 0),
    "unlink": lambda folder: (folder / "notes.txt").unlink(),
    "rename": lambda folder: (folder / "notes.txt").rename(folder / "new"),
    "chmod": lambda folder: (folder / "notes.txt").chmod(0o600),
    "mkdir": lambda folder: (folder / "new").mkdir(),
    "rmdir": lambda folder: (folder / "deep").rmdir(),
    "symlink": lambda folder: (folder / "new").symlink_to("notes.txt"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_mount_is_read_only(mnt, change):
    with raises_errno(errno.EROFS):
        CHANGES[change](mnt / "small")
    assert (mnt / "small/notes.txt").read_bytes() == SMALL["notes.txt"]


def test_the_mount_is_private_nosuid_and_nodev(mnt):
    assert {"nosuid", "nodev"} <= mount_options(mnt)
    assert "allow_other" not in mount_options(mnt)
