/* compressed_segmentation. Any thread may call this; it keeps nothing. */
#pragma once

#include "codecs/chunk.h"

/* Write the `wanted` labels of a chunk of `extent`, whose axes are x, y, z and channel, to `to`.
 * A label has `size` bytes, 4 or 8, and `block` at most 2^32 of them. */
bool decode_labels(
    Slice stored, const int64_t *block, size_t size, const int64_t *extent, const Selection *wanted,
    const View *to, Fault *fault
);
