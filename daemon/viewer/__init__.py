"""`arrayfs view`: the tree of the mount, as a web page on loopback."""
