"""A network with only loopback, so that no client library can reach a cloud or its metadata."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

OUTER_NETWORK = "ARRAYFS_BENCH_OUTER_NETWORK"
SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def isolate() -> None:
    """Start this command again in new namespaces; return only once inside them."""
    network = os.readlink("/proc/self/ns/net")
    if os.environ.get(OUTER_NETWORK, network) == network:
        # A private mount table also means that a killed run leaves no mount behind.
        unshare = ["unshare", "--net", "--mount"]
        if os.geteuid() != 0:
            unshare += ["--user", "--map-root-user"]
        if subprocess.run([*unshare, "true"]).returncode:
            sys.exit("The benchmarks need a network namespace: allow user namespaces, or use sudo.")
        os.environ[OUTER_NETWORK] = network
        os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])

    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        NO_GCE_CHECK="true",
        AWS_EC2_METADATA_DISABLED="true",
        # TensorStore has no anonymous GCS mode. Given any token, it searches for no credentials.
        GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
    )
