"""Errors, limits, names, task groups and tracing, which every layer uses."""

__version__ = "0.1.0"
