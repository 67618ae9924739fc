"""A network with only loopback, so that no client library can reach a cloud or its metadata."""

import ctypes
import fcntl
import os
import socket
import stat
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import TypeVar

OUTER_NETWORK = "ARRAYFS_BENCH_OUTER_NETWORK"
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
NOBODY = 65534
PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP = 28, 4

T = TypeVar("T")


def is_root() -> bool:
    """Not just in a namespace of its own."""
    with open("/proc/self/uid_map") as mapping:
        return os.geteuid() == 0 and int(mapping.read().split()[2]) > NOBODY


def open_fuse_to_all() -> None:
    """As most machines have it. Only this mount namespace sees the change."""
    if os.stat("/dev/fuse").st_mode & 0o006 != 0o006:
        with tempfile.TemporaryDirectory() as folder:
            os.mknod(node := f"{folder}/fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
            os.chmod(node, 0o666)
            subprocess.run(["mount", "--bind", node, "/dev/fuse"], check=True)


def as_nobody(reader: Callable[..., T], *arguments: object) -> T:
    """Only the mounter may read a mount. The reader can still import from root's folders."""
    ctypes.CDLL(None).prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP, 0, 0, 0)
    os.setresgid(NOBODY, NOBODY, NOBODY)
    os.setresuid(NOBODY, NOBODY, NOBODY)
    return reader(*arguments)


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
