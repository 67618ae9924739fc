/* The codecs from bytes to bytes. Any thread may undo a step. */
#pragma once

#include "codecs/scratch.h"
#include "codecs/vectors.h"

/* Bytes that lie in `blob`, which they own; or, if that is NULL, in somebody else's memory. */
typedef struct {
    Slice bytes;
    Blob *blob;
} Held;

typedef struct Step Step;

/* Decode `stored` into `made`, which is empty before. Its bytes may be a part of `stored`. The
 * caller releases `made->blob`, even after a fault. */
typedef bool Undo(const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault);

struct Step {
    Undo *undo;
    size_t limit; /* The most bytes that it may make. */
    bool is_tight; /* Whether it is expected to make about that many. */
    int64_t option; /* The width of a shuffle's elements, or whether a checksum comes first. */
};

Undo undo_blosc, undo_gzip, undo_lz4, undo_zlib, undo_zstd;

/* By the codec's name in numcodecs, or NULL. */
Undo *undo_named(const char *name);

/* Replace `held` with what the step makes of it. After a fault it is as it was. */
bool run_step(const Step *step, Allocate *allocate, Held *held, Fault *fault);

/* Make `made` a new buffer of `size` bytes. */
bool reserve(size_t size, Allocate *allocate, Held *made, Fault *fault);

/* Refuse a size that the data of codec `name` states, if it is over the limit. */
bool check_stated(const char *name, uint64_t size, size_t limit, Fault *fault);

/* Make `held` own its bytes, in a lasting buffer that is not much larger than they are. */
bool make_lasting(Held *held, Fault *fault);

/* The Castagnoli checksum of some bytes, continued from that of the bytes before them. */
uint32_t extend_crc32c(uint32_t previous, Slice bytes);

enum { MOST_PLANES = 16 };

/* `count` elements of `width` bytes, whose n-th bytes lie together from `planes[n] + first`. */
void unshuffle(char *to, const char *const *planes, int width, size_t first, size_t count);

/* The same, which the compiler turns into vector shuffles if `width` is a constant. */
INLINE void weave(
    char *restrict to, const char *const *planes, int width, size_t first, size_t count
) {
    const char *from[MOST_PLANES];
    for (int byte = 0; byte < width; byte++) from[byte] = planes[byte] + first;
    for (size_t at = 0; at < count; at++)
        for (int byte = 0; byte < width; byte++) to[at * width + byte] = from[byte][at];
}

static inline uint32_t little_u32(const char *bytes) {
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "arrayfs needs a little-endian machine");
