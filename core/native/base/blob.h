/* Buffers that are freed by their last reference. Any thread may call these functions.
 *
 * Touching a fresh GiB costs 0.8 s in 4 KiB pages and 0.2 s in huge ones, and reusing it costs
 * nothing. So all but the smallest and the largest come from a pool on huge pages.
 */
#pragma once

#include <stdatomic.h>

#include "base/base.h"

enum { LEAST_POOLED = 16 * KiB };

typedef struct Blob {
    char *data;
    size_t size;
    atomic_int references;
    int cache_entries; /* How many hold it, so that the cache counts it once. */
    struct Segment *segment;
} Blob;

/* `size` bytes of any content with one reference, or NULL if there is no memory. */
Blob *blob_new(size_t size);
Blob *blob_copy(Slice bytes);
/* Both take NULL too. */
Blob *blob_hold(Blob *blob);
void blob_release(Blob *blob);

/* The bytes of all pooled buffers, and of the gaps that share a huge page with one. */
void pool_usage(size_t *taken, size_t *gaps);
/* Give unused memory back to the kernel, all but `keep` bytes. */
void pool_shrink(size_t keep);
/* Held across a fork, so that the child finds the pool whole. */
void pool_lock(void);
void pool_unlock(void);
