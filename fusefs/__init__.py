"""The FUSE layer: it serves the namespace of `core` to the kernel."""
