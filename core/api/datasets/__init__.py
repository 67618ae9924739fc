"""Versioned datasets for callers that block: the Python API, and builds."""
