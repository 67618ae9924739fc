"""Fixtures for every test. Those named `module_*` are shared by the tests of one file."""

from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import environment, mounts, servers  # noqa: E402


def pytest_configure(config):
    # Before collection, because cloud libraries read the environment when they are imported.
    stack = ExitStack()
    stack.enter_context(environment.isolated())
    config.add_cleanup(stack.close)


@pytest.fixture
def local(tmp_path_factory):
    return servers.Folder(tmp_path_factory.mktemp("local"))


@pytest.fixture
def gcs(tmp_path_factory):
    with servers.fake_gcs(tmp_path_factory.mktemp("gcs")) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def module_gcs(tmp_path_factory):
    with servers.fake_gcs(tmp_path_factory.mktemp("gcs")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def moto_url():
    with servers.serving("-c", servers.MOTO) as url:
        yield url


@pytest.fixture
def s3(moto_url):
    bucket = servers.MotoS3(moto_url)
    with closing(bucket.client):
        yield bucket


@pytest.fixture(scope="session")
def emulator_url(tmp_path_factory):
    with servers.serving("-c", servers.EMULATOR, cwd=tmp_path_factory.mktemp("emulator")) as url:
        yield url


@pytest.fixture
def emulator(emulator_url):
    return servers.EmulatedGcs(emulator_url)


@pytest.fixture
def plain_http(tmp_path_factory):
    root = tmp_path_factory.mktemp("http")
    with servers.serving("-c", servers.PLAIN_HTTP, root) as url:
        yield servers.PlainHttp(root, url)


@pytest.fixture(scope="session")
def arrayfs():
    return mounts.arrayfs


@pytest.fixture
def mount(tmp_path_factory):
    with closing(mounts.Mounter(tmp_path_factory, lifetime=110)) as mounter:
        yield mounter


@pytest.fixture(scope="module")
def module_mount(tmp_path_factory):
    with closing(mounts.Mounter(tmp_path_factory, lifetime=300)) as mounter:
        yield mounter
