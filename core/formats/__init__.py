"""One package for each format. Its `__init__` holds the descriptor."""
