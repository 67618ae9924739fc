"""A web server with TLS and no delay. nginx costs little, so the client's own cost shows."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from scripts.benchmarks.servers import START_TIMEOUT, running
from scripts.benchmarks.timing import Failed

# Without a master, nginx is one process that keeps its user and ends with the benchmarks.
CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{ worker_connections 1000; }}
http {{
  access_log off; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} ssl; root "{root}";
    ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
  }}
}}
"""
CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
    "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)


def find_nginx() -> str | None:
    return shutil.which("nginx") or shutil.which("/usr/sbin/nginx")


@contextmanager
def serve_tls(root: Path) -> Iterator[str]:
    """Give the URL of `root`. Processes that start meanwhile trust its self-signed certificate."""
    if not (nginx := find_nginx()) or not shutil.which("openssl"):
        raise Failed("TLS needs nginx and openssl: sudo apt-get install nginx-light openssl")
    with tempfile.TemporaryDirectory(prefix="arrayfs-bench-tls-") as folder:
        subprocess.run(CERTIFY.split(), cwd=folder, check=True, capture_output=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        Path(folder, "nginx.conf").write_text(CONFIG.format(port=port, root=root))
        trust = dict.fromkeys(["SSL_CERT_FILE", "TENSORSTORE_CA_BUNDLE"], f"{folder}/cert.pem")
        with (
            running([nginx, "-p", folder, "-c", "nginx.conf"], subprocess.DEVNULL) as process,
            mock.patch.dict(os.environ, trust),
        ):
            deadline = time.monotonic() + START_TIMEOUT
            while not Path(folder, "nginx.pid").exists():  # It is written once the port is open.
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failed("nginx did not start")
                time.sleep(0.02)
            yield f"https://127.0.0.1:{port}"
