"""What all reads share: the memory budget, buffers, the memory cache and worker threads."""
