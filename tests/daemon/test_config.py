"""The daemon's configuration file, and who may know what."""

import pytest

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import GiB, MiB
from arrayfs.daemon.control.server import Caller
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.supervisor import config

MOUNT = '[[mount]]\nsource = "/data"\nmountpoint = "/mnt/a"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "a.toml").write_bytes(text.encode(errors="surrogateescape"))
        return config.load(str(tmp_path / "a.toml"))

    return load


def test_defaults_overrides_and_shares_of_memory(load):
    text = '\ufeffmemory = "3G"\r\nttl = 5\ncache-dir = "/c"\nanonymous = true\nmetrics = 9477\n'
    text += MOUNT + 'memory = "2G"\nttl = 0.5\ncredentials = "/key"\n'
    loaded = load(text + MOUNT.replace("/a", "/b") + MOUNT.replace("/a", "/c"))
    a, b, c = (mount.settings for mount in loaded.mounts.values())
    assert (a.memory, a.ttl, a.anonymous, a.cache_dir) == (2 * GiB, 0.5, False, "/c")
    assert (b.memory, b.ttl, b.anonymous, c.memory) == (512 * MiB, 5, True, 512 * MiB)
    assert (loaded.metrics, a.metrics) == (("127.0.0.1", 9477), None)
    assert load(MOUNT).metrics is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version: this arrayfs reads version 1"),
        ("memory = ", "not valid TOML.*end of document"),
        ("# \udcff", "not UTF-8"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ('memroy = "1G"', "unknown key 'memroy'; did you mean memory"),
        ("ttl = -1", "bad ttl"),
        ("ttl = nan", "bad ttl"),
        ("ttl = true", "ttl: write"),
        ('cache_dir = "cache"', "cache_dir: write an absolute path"),
        ('cache_dir = "/a"\ncache-dir = "/b"', "given twice"),
        ("cache_size = 5", "at least 2M"),
        ("metrics = 70000", "bad metrics"),
        ('read_ahead = "1G"', "read_ahead: "),
        ('user = "no such user"', "user: there is no user"),
        ('source = "/x"', r"source: it belongs under a \[\[mount"),
        ("[mount]", r"\[\[mount\]\]"),
        ('[[mount]]\nsource = "/x"', "mount 1: mountpoint: it is missing"),
        (MOUNT + 'cache_dir = "/c"', "mount 1: cache_dir: it belongs above"),
        (MOUNT + "umask = 27", "umask: write its value as text"),
        (MOUNT + 'allow_other = "no"', "allow_other: write true or false"),
        (MOUNT + MOUNT.replace("/a", "/a/b"), "mount 2: mountpoint: .* overlaps"),
        (MOUNT.replace("/data", "ftp://u:hunter2@x"), "mount 1: source: ftp:// is no known"),
        (MOUNT.replace("/data", "s3://key:hunter2/x@b"), "mount 1: source: s3:// takes no login"),
        (MOUNT.replace("/data", "hf://o/r") + 'credentials = "/absent"', "cannot read the token"),
        ('metrics = "é..x:9477"', "bad metrics"),
        ('cache_dir = "/mnt/a/c"\n' + MOUNT, "cache_dir: it is inside the mount point"),
        ('memory = "1G"\n' + MOUNT + 'memory = "2G"', "memory: 1 GiB is too little"),
        ('memory = "20M"\n' + MOUNT + MOUNT.replace("/a", "/b"), "too little"),
    ],
    ids=lambda value: ascii(value[:25]),
)
def test_a_bad_file_is_refused_by_key_and_cause(load, text, cause):
    with pytest.raises(BadRequest, match=rf"a\.toml: .*{cause}") as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_who_may_read_follows_the_modes_and_the_folders_above(tmp_path):
    def may(uid, groups=(), point="/mnt", allow_other=True, umask=0o027):
        settings = Settings(allow_other=allow_other, uid=61001, gid=61010, umask=umask)
        return Caller(uid, frozenset(groups)).may_read(61000, point, settings)

    assert all([may(0), may(61000), may(61001), may(61002, [61010]), may(61002, umask=0o022)])
    assert not may(61002)
    assert not may(61001, allow_other=False)
    assert not may(61002, [61010], umask=0o070)
    tmp_path.chmod(0o700)
    assert not may(61001, point=f"{tmp_path}/mnt")
