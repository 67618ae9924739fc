/* Reading any part of a Blosc frame. A `Frame` belongs to the thread that opened it.
 *
 * Blosc copies the byte planes of a block together, interleaves them into a buffer, and leaves the
 * placing to its caller: three passes. For the usual kinds of frame we make one. Blosc reads the
 * others.
 */
#pragma once

#include "codecs/steps.h"
#include "codecs/views.h"

typedef struct {
    Slice stored; /* The caller's, who keeps it until the frame is closed. */
    size_t size, block;
    int flags, width;
    int planes; /* A power of two; or 0 if Blosc must read it, which is best done in one call. */
    Blob *scratch;
    size_t start, stop; /* The block that `plane` points into. */
    const char *plane[MOST_PLANES];
} Frame;

/* It holds at most `limit` bytes. Spare bytes may follow it. After a fault it needs no closing. */
bool frame_open(Frame *frame, Slice stored, size_t limit, Fault *fault);
void frame_close(Frame *frame);

/* Its bytes where they lie, if it is not compressed; or else NULL. */
const char *frame_plain_bytes(const Frame *frame);

/* Decode `size` bytes from `offset`, which lie within the frame. Other blocks are not looked at. */
bool frame_read(Frame *frame, size_t offset, size_t size, char *to, Fault *fault);

/* The same for rows of `size` bytes, which are the last axis of `walk`. The frame has planes. */
bool frame_place(
    Frame *frame, size_t offset, const Walk *walk, size_t size, const View *to, Fault *fault
);
