"""What `arrayfs service install` writes, under systemd's checker and the real mount(8)."""

import re

import pytest

from arrayfs.core.base.errors import BadRequest
from arrayfs.daemon.supervisor import config, install
from tests.support.daemons import needs_root
from tests.support.environment import refusing_address
from tests.support.mounts import run


@pytest.fixture(scope="module")
def root(tmp_path_factory, arrayfs):
    root = tmp_path_factory.mktemp("root")
    said = arrayfs("service", "install", "--root", root).stdout
    assert all(f"wrote     {path}\n" in said for path in root.rglob("*") if path.is_file())
    return root


@pytest.mark.parametrize("kind", ["system", "user"])
def test_systemd_accepts_the_unit(root, kind, tmp_path):
    unit = root / f"etc/systemd/{kind}/arrayfs.service"
    command = ["systemd-analyze", f"--{kind}", "verify", "--recursive-errors=no", unit]
    assert "arrayfs" not in run(*command, env={"XDG_RUNTIME_DIR": str(tmp_path)}).stderr
    assert {"Type=notify", "WatchdogSec=30"} <= set(unit.read_text().splitlines())


def test_the_example_is_valid_as_it_is_and_uncommented(root, tmp_path):
    example = root / "etc/arrayfs/arrayfs.toml"
    assert not config.load(str(example)).mounts
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?=\S)", "", example.read_text()))
    assert len(config.load(str(tmp_path / "all.toml")).mounts) == 2


def test_installing_again_keeps_what_is_not_ours(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    install.install(user=True, root=None)
    (tmp_path / "arrayfs/arrayfs.toml").write_text("ttl = 1")
    install.install(user=True, root=None)
    assert re.search("unchanged .*service\nkept .*toml", capsys.readouterr().out)
    assert (tmp_path / "arrayfs/arrayfs.toml").read_text() == "ttl = 1"
    (tmp_path / "systemd/user/arrayfs.service").write_text("[Unit]")
    with pytest.raises(BadRequest, match="was not written by arrayfs"):
        install.install(user=True, root=None)


@needs_root
def test_mount_and_fstab_with_an_empty_environment(root, gcs, tmp_path):
    gcs.put("hello", b"hello\n")
    (tmp_path / "mnt").mkdir()
    options = f"anonymous,log_file={tmp_path}/log,endpoint="
    (tmp_path / "fstab").write_text(
        f"{gcs.source} {tmp_path}/mnt arrayfs _netdev,nofail,x-a.b=c,{options}{gcs.url} 0 0\n"
    )
    # The namespaces keep the helper out of this machine's /sbin, and end whatever is left.
    script = """
        mount=$(command -v mount)
        $mount --bind "$0/sbin" /sbin
        env -i $mount -T fstab "$PWD/mnt" && cat mnt/hello && umount mnt
        env -i $mount -t fuse.arrayfs "$1" mnt -o "$2"
    """
    with refusing_address() as nowhere:
        private = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
        offline = f"timeout=0.2,{options}http://{nowhere}"
        result = run(
            *private, "sh", "-c", script, root, gcs.source, offline, cwd=tmp_path, check=False
        )
    assert (result.stdout, result.returncode) == ("hello\n", 32), result.stderr
    assert f"mount.arrayfs: {gcs.source}" in result.stderr
