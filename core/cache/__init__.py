"""Memory under one budget: buffers, admission, and the cache."""
