"""Paths to nodes, nodes to the kernel. Only `operations` and `handshake` import pyfuse3."""
