"""Record datasets: formats, views, the tree of folders, streams, and the Python classes."""
