"""From a path to what it names: the registry, the resolver and the tree of nodes."""
