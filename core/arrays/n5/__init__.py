"""N5 containers."""
