"""Element types, regions and memory layouts. Nothing here does I/O."""
