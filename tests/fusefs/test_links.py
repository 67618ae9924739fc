"""Symbolic links on a writable mount of a local source behave as they do on a disk."""

import errno
import os
import shlex
import sys

import numpy as np
import pytest

from tests.support.daemons import as_user, needs_root
from tests.support.mounts import raises_errno, run

PYTHON = shlex.quote(sys.executable)
needs_tracing = pytest.mark.skipif(os.geteuid() != 0, reason="the mount must see our system calls")


def shell(folder, script):
    return run("bash", "-ec", script, cwd=folder).stdout


@pytest.fixture
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    (folder / "sub").mkdir()
    (folder / "file").write_text("far")
    (folder / "sub/up").symlink_to("../file")
    np.save(folder / "x.npy", np.arange(3))
    return folder


@pytest.fixture
def mounted(local, mount, outside):
    local.put("run/v3/file", b"near")
    targets = {
        "out": outside,
        "climbing": os.path.relpath(outside, local.root / "run"),
        "file": outside / "file",
        "in": "v3",
        "absolute": local.root / "run/v3",
        "gone": "nothing",
        "loop": "loop",
    }
    for name, target in targets.items():
        (local.root / "run" / name).symlink_to(target)
    return mount(local, "--allow-writes")


COPIES = [
    "cp -a run {}",
    "cp -r run {}",
    "rsync -a run/ {}",
    "mkdir {0}; tar c -C run . | tar x -C {0}",
    PYTHON + " -c \"import shutil; shutil.copytree('run', '{}', symlinks=True)\"",
]


@pytest.mark.parametrize("within", [False, True])
def test_copies_of_links_lead_to_the_same_data(within, mounted, local, outside, tmp_path):
    for number, command in enumerate(COPIES):
        copy = (mounted if within else tmp_path) / str(number)
        shell(mounted, command.format(copy))
        for each in {copy, local.root / copy.name if within else copy}:
            assert shell(each, "cat {out,climbing,.,in,absolute}/file") == "farfarfarnearnear"
            texts = [os.readlink(each / name) for name in ("out", "in", "gone", "loop")]
            assert texts == [str(outside), "v3", "nothing", "loop"], command


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf run",
        "find run -delete",
        "mkdir empty; rsync -a --delete empty/ run; rmdir empty run",
        PYTHON + " -c \"import shutil; shutil.rmtree('run')\"",
        "mv run {0}; cat {0}/run/out/file",
    ],
)
def test_removing_leaves_targets_alone(command, mounted, local, outside, tmp_path):
    shell(mounted, command.format(tmp_path))
    assert os.listdir(local.root) == []
    assert shell(outside, "ls; cat sub/up").split() == ["file", "sub", "x.npy", "far"]


@needs_tracing
def test_a_path_through_a_link_stays_in_the_mount(mounted, outside):
    shell(mounted, "cp -r run/out copy")
    mounted.why(".arrayfs-followed/copy/x.npy@/data.npy", status=0)
    for name in "run/out", "run/climbing", "copy":
        assert np.load(mounted / name / "x.npy@/data.npy").tolist() == [0, 1, 2]
        assert (mounted / name).resolve() == outside
        assert os.readlink(mounted / name / "sub/up") == "../file"
        assert (mounted / name / "sub/up").read_text() == "far"


def test_a_link_into_the_mount_is_stored_as_one_into_the_source(mounted, local, tmp_path):
    (tmp_path / "alias").symlink_to(mounted / "run")
    shell(mounted, f"ln -s {mounted}/run/v3 a; ln -s {tmp_path}/alias/v3 b; mv a run; mv b run")
    for name in "run/a", "run/b":
        assert os.readlink(local.root / name) == str(local.root / "run/v3")
        assert os.readlink(mounted / name) == str(mounted / "run/v3")
        assert (mounted / name / "file").read_text() == "near"


def test_a_new_link_that_climbs_out_starts_from_the_mount(local, mount, outside, tmp_path):
    (deep := tmp_path / "a/b").mkdir(parents=True)
    mounted = mount(local, "--allow-writes", at=deep)
    shell(mounted, f"ln -sr {outside}/file link; echo -n ther >> link")
    assert (outside / "file").read_text() == (local.root / "link").read_text() == "farther"


def test_a_link_that_is_replaced_shows_its_new_target(mounted):
    for number in range(3):
        np.save(mounted / f"{number}.npy", np.array([number]))
        shell(mounted, f"ln -sfn {number}.npy latest.npy")
        for name in "latest.npy", "latest.npy@/data.npy":
            assert np.load(mounted / name).tolist() == [number]
    with open(mounted / "log", "w") as log:
        log.write("replaced while it is open")
        shell(mounted, "ln -sf run/v3/file log")
    assert (mounted / "log").read_text() == "near"


def test_links_are_refused_where_no_file_could_be(mounted):
    np.save(mounted / "x.npy", np.arange(3))
    for name, number in {"x.npy@/a": errno.EROFS, ".arrayfs-tmp": errno.EINVAL}.items():
        with raises_errno(number, errno.EACCES):
            os.symlink("run", mounted / name)


@needs_root
def test_a_shared_mount_follows_no_link_out_of_the_source(local, mount, outside):
    local.root.chmod(0o777)
    mounted = mount(local, "--allow-writes", "--allow-other", "--umask", "0")
    for name, target in {"folder": outside, "file": outside / "file"}.items():
        os.symlink(target, mounted / name)
        assert os.readlink(mounted / name) == str(target)
    for name in "folder/file", "file", "file@", ".arrayfs-followed/folder/file":
        with raises_errno(errno.EACCES, errno.ENOENT):
            (mounted / name).read_bytes()
    refused = run(*as_user(61234), "ln", "-s", "file", "theirs", cwd=mounted, check=False)
    assert refused.returncode
    shell(mounted, "rm folder file")
    assert os.listdir(local.root) == []


def test_a_link_to_another_outside_folder_shows_that_folder(mounted, outside, tmp_path):
    (tmp_path / "file").write_text("other")
    script = f"""
        cat run/out/file
        ln -sfn {tmp_path} run/out; cat run/out/file
        rm run/out; ln -s {outside} run/out; cat run/out/file
        ln -s {mounted}/run/v3 run/out/sub/back; cat run/out/sub/back/file
    """
    assert shell(mounted, script) == "farotherfarnear"
