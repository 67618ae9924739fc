"""Saving checkpoints from Python, and restoring them."""
