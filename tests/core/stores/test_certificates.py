"""A server is trusted if Python's own TLS client trusts it, given the same variables."""

import socket
import ssl
from urllib.parse import urlsplit

import pytest

from arrayfs.core.base.errors import StoreFailed
from tests.core.stores.test_http import head, read, scripted
from tests.support.mounts import run


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    """A root, an intermediate that it signed, and a server's certificate that this one signed."""
    folder, signer = tmp_path_factory.mktemp("authorities"), []
    for name in "root", "intermediate", "server":
        is_server = name == "server"
        extension = "subjectAltName=IP:127.0.0.1" if is_server else "keyUsage=keyCertSign"
        run(
            *("openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", f"/CN={name}"),
            *("-keyout", f"{name}.key", "-out", f"{name}.pem", "-addext", extension, *signer),
            cwd=folder,
        )
        signer = ["-CA", f"{name}.pem", "-CAkey", f"{name}.key"]
    chain = [(folder / f"{name}.pem").read_text() for name in ("server", "intermediate")]
    (folder / "chain.pem").write_text("".join(chain))
    (folder / "hashed").mkdir()
    (folder / "hashed/root.pem").symlink_to(folder / "root.pem")
    run("openssl", "rehash", folder / "hashed")
    return folder


def python_trusts(url):
    context, server = ssl.create_default_context(), urlsplit(url)
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN  # The defaults vary with Python's version.
    with socket.create_connection((server.hostname, server.port)) as connection:
        try:
            context.wrap_socket(connection, server_hostname=server.hostname).close()
        except ssl.SSLCertVerificationError:
            return False
    return True


@pytest.mark.parametrize(
    ("file", "folders", "is_trusted"),
    [
        ("{0}/root.pem", "{0}/absent", True),
        ("{0}/intermediate.pem", "{0}/absent", True),
        ("{0}/absent", "{0}/hashed", True),
        ("{0}/absent", "{0}/absent:{0}/hashed", True),
        ("{0}/absent", "{0}/absent", False),
        ("", "", False),
    ],
)
async def test_trust_follows_the_variables(authorities, monkeypatch, file, folders, is_trusted):
    monkeypatch.setenv("SSL_CERT_FILE", file.format(authorities))
    monkeypatch.setenv("SSL_CERT_DIR", folders.format(authorities))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authorities / "chain.pem", authorities / "server.key")
    with scripted([head(200, "Content-Length: 2"), b"ok"], tls=tls) as (url, _):
        if is_trusted:
            assert await read(url) == b"ok"
        else:
            with pytest.raises(StoreFailed, match="bad certificate"):
                await read(url)
        assert python_trusts(url) == is_trusted
