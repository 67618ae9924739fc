"""Paths to nodes, and nodes to the kernel. Only `operations` imports pyfuse3."""
