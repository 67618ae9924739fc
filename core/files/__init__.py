"""Things with a size and bytes, and reading ahead in them."""
