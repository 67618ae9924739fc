"""Keys to bytes: one backend for each kind of source, and one retry policy over them."""
