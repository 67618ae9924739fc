"""Cached access to stored bytes: folders, byte sources, and the executor of read plans."""
