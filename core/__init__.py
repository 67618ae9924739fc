"""The storage engine. It knows nothing of FUSE."""
