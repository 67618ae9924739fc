"""Servers, mounts and sample data for the tests."""
