"""A store as folders and files, cached."""
