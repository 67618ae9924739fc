"""Arrays for Python code: `arrayfs.open` and all that it leads to."""
