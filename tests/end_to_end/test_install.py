"""arrayfs as users get it: installed by plain pip, away from the checkout."""

import ast
import os
import re
import shutil
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from arrayfs.core.native import _native
from tests.support.environment import CHECKOUT, for_pip
from tests.support.mounts import run
from tests.support.samples import assert_holds, ramp, zarr_objects

pytestmark = pytest.mark.timeout(400)
NAMESPACES = ("google", "backports")  # Shared by several distributions.
NEWER_STDLIB = {"compression"}
BLIND_COMPILER = """#!/bin/sh
for word; do
  case $word in *.c) grep -qE '<(blosc|sqlite3).h>' "$word" && exit 1 ;; esac
done
exec cc "$@"
"""


def pip(*args):
    run(sys.executable, "-m", "pip", *args, env=for_pip(), timeout=300)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a commit: uncommitted changes count, and builds leave the checkout clean."""
    root = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT).stdout
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, root / name, follow_symlinks=False)
    git = "git", "-C", root, "-c", "user.name=tests", "-c", "user.email=tests@tests.invalid"
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "-m", "Snapshot")
    return root


@pytest.fixture(scope="module", params=["sdist", "git"])
def prefix(request, repository, tmp_path_factory):
    """A fresh environment that has arrayfs installed, and borrows its dependencies from ours."""
    root = tmp_path_factory.mktemp("venv")
    venv.create(root, symlinks=True)
    target = f"git+{repository.as_uri()}"
    if request.param == "sdist":  # `build` makes an sdist, and the wheel from that.
        run(sys.executable, "-m", "build", "-o", root, repository, env=for_pip(), timeout=300)
        (target,) = root.glob("*-cp311-abi3-*.whl")
    pip("--python", root / "bin/python", "install", "--no-deps", "--no-compile", target)
    # Python reads no .pth files in a folder added this way, so our editable install stays out.
    (site_packages(root) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return root


def site_packages(prefix):
    return next(prefix.glob("lib/python*/site-packages"))


def test_only_the_arrayfs_package_is_installed(prefix):
    site = site_packages(prefix)
    assert [path.name for path in site.iterdir() if not path.suffix] == ["arrayfs"]
    assert not list(site.glob("*.py"))
    assert (site / "arrayfs/py.typed").exists()
    for part in "core", "fusefs", "daemon":
        assert (site / "arrayfs" / part / "__init__.py").is_file()
    assert not any(path.is_symlink() for path in site.rglob("*"))


def test_the_viewer_is_installed_whole(prefix):
    static = "daemon/viewer/static"
    installed = os.listdir(site_packages(prefix) / "arrayfs" / static)
    assert sorted(installed) == sorted(os.listdir(CHECKOUT / static))


def test_the_installed_command_mounts(prefix, gcs, mount, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    script = "import arrayfs.daemon.cli as cli; print(cli.__file__)"
    assert Path(run(prefix / "bin/python", "-c", script).stdout.strip()).is_relative_to(prefix)
    values = ramp((6, 7))
    gcs.put_all(zarr_objects(values, (4, 4)), "vol.zarr")
    mnt = mount(gcs, program=prefix / "bin/arrayfs")
    assert str(prefix) in Path(f"/proc/{mnt.pid}/cmdline").read_text()
    assert_holds(mnt / "vol.zarr@/slice=1:", values[1:])


def failed_build(repository, folder, **variables):
    command = sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository
    result = run(*command, env={**for_pip(), **variables}, timeout=300, check=False)
    assert result.returncode
    return result.stderr


def test_missing_headers_name_their_packages(repository, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(BLIND_COMPILER)
    compiler.chmod(0o755)
    message = failed_build(repository, tmp_path, CC=str(compiler))
    assert "without blosc.h, sqlite3.h" in message
    assert "apt-get install libblosc-dev libsqlite3-dev\n" in message


def test_a_missing_compiler_names_its_package(repository, tmp_path):
    assert "apt-get install gcc" in failed_build(repository, tmp_path, CC=str(tmp_path / "absent"))


@pytest.mark.parametrize("command", ["ls", "mount", "doctor"])
def test_a_missing_library_names_the_packages(repository, tmp_path, command):
    copy = shutil.copytree(repository / "arrayfs", tmp_path / "arrayfs")
    built = Path(_native.__file__)
    needing_another = built.read_bytes().replace(b"libblosc.so", b"libblosx.so")
    (copy / "core/native" / built.name).write_bytes(needing_another)
    (tmp_path / "empty").mkdir()
    arguments = [copy, "empty"] if command == "mount" else [copy]
    result = run(sys.executable, "-m", "arrayfs", command, *arguments, cwd=tmp_path, check=False)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "libblosx.so" in line
    packages = re.search(r"apt-get install ([^`]*libblosc-dev[^`]*)", line)[1]
    for file in "README.md", "scripts/setup":
        assert packages in (CHECKOUT / file).read_text()


def imported_names(package):
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def top_level(parts):
    return ".".join(parts[: 2 if parts[0] in NAMESPACES else 1])


def test_every_import_is_a_declared_dependency(prefix):
    site = site_packages(prefix)
    (installed,) = metadata.distributions(name="arrayfs", path=[str(site)])
    provided = {"arrayfs", *sys.stdlib_module_names, *NEWER_STDLIB}
    for requirement in map(Requirement, installed.requires):
        if requirement.marker and not requirement.marker.evaluate():
            provided.add(requirement.name)
            continue
        for file in metadata.files(requirement.name):
            provided.add(top_level([part.partition(".")[0] for part in file.parts]))
    imported = {top_level(name.split(".")) for name in imported_names(site / "arrayfs")}
    assert "numpy" in imported
    assert imported <= provided, imported - provided
