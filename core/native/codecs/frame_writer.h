/* Writing the usual kind of Blosc frame, LZ4 after a byte shuffle, straight from an array.
 *
 * Blosc needs the chunk gathered first, and then shuffles it: two passes through memory. Here each
 * row goes to the byte planes of its block, which stay in the processor's cache for LZ4. Any thread
 * may call these. The values are the caller's, and must not change meanwhile.
 */
#pragma once

#include "codecs/views.h"

/* Whether elements of `width` bytes lie in rows that are long enough, and fit a frame. */
bool frame_suits(const View *values, size_t width);

/* For values that suit, in C order, and a `level` from 1 to 9. The frame is the first `size` bytes
 * of the result, which the caller releases. NULL after a fault. */
Blob *frame_write(const View *values, size_t width, int level, size_t *size, Fault *fault);
