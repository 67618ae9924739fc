"""Versioned datasets: rows by key, in immutable versions that share what they have in common."""
