"""Paths to nodes, and nodes to the kernel. The tree of nodes works without pyfuse3."""
