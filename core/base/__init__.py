"""Errors, limits, names, task groups and tracing, which every layer uses."""
