"""Tools for developing arrayfs; not installed."""
