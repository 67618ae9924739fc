"""Mount a bucket and read the arrays inside it, and lazy views of them, as plain files."""

__version__ = "0.1.0"
