"""Lazy views, and the verbs that name them in a path."""
