#include "codecs/frame_writer.h"

#include <blosc.h>
#include <endian.h>
#include <lz4.h>

#include "codecs/delivery.h"
#include "codecs/scratch.h"
#include "codecs/vectors.h"

enum {
    HEADER = BLOSC_MIN_HEADER_LENGTH,
    FEWEST_SPLIT = 128, /* Readers take a block of fewer elements to be one stream. */
    PLANE_BYTES = 128 * KiB, /* What Blosc chooses at its default level. */
    BLOCK_BYTES = 512 * KiB,
    AHEAD = 16, /* The rows that are asked for before they are needed. */
};

typedef struct {
    const char *data;
    Walk walk;
    Cursor at, ahead;
    int64_t taken; /* Elements of the present row. */
} Rows;

static View dense_like(const View *values, size_t width) {
    View dense = *values;
    for (int axis = dense.rank; axis--; width *= dense.shape[axis]) dense.strides[axis] = width;
    return dense;
}

bool frame_suits(const View *values, size_t width) {
    if (width != 1 && width != 2 && width != 4 && width != 8) return false;
    const int64_t count = count_elements(values);
    if (count < FEWEST_SPLIT || count > (int64_t)(BLOSC_MAX_BUFFERSIZE / width)) return false;
    const View dense = dense_like(values, width);
    Walk walk;
    plan_walk(&walk, values, &dense, &dense);
    const Axis row = walk.axes[walk.rank - 1];
    return row.from == (int64_t)width && row.count >= 32;
}

INLINE void shuffle_of(char *restrict planes, size_t count, Rows *rows, size_t width) {
    const int outer = rows->walk.rank - 1;
    const int64_t length = rows->walk.axes[outer].count;
    const size_t fetched = LESSER(length * width, 8 * LINE);
    for (size_t done = 0, part; done < count; done += part) {
        const char *restrict from = rows->data + rows->at.from + rows->taken * width;
        const char *coming = rows->data + rows->ahead.from;
        for (size_t byte = 0; byte < fetched; byte += LINE) __builtin_prefetch(coming + byte, 0, 2);
        __builtin_prefetch(coming + fetched - 1, 0, 2);
        part = LESSER(count - done, (size_t)(length - rows->taken));
#pragma GCC ivdep
        for (size_t at = 0; at < part; at++)
#pragma GCC unroll 8
            for (size_t plane = 0; plane < width; plane++)
                planes[plane * count + done + at] = from[at * width + plane];
        if ((rows->taken += part) < length) continue;
        rows->taken = 0;
        advance(&rows->at, rows->walk.axes, outer);
        advance(&rows->ahead, rows->walk.axes, outer);
    }
}

/* The next `count` elements: the first byte of each, then the second, and so on. */
WIDE_VECTORS
static void shuffle(char *planes, size_t count, Rows *rows, size_t width) {
    switch (width) {
    case 1: shuffle_of(planes, count, rows, 1); break;
    case 2: shuffle_of(planes, count, rows, 2); break;
    case 4: shuffle_of(planes, count, rows, 4); break;
    default: shuffle_of(planes, count, rows, 8);
    }
}

static void put_u32(char *to, uint32_t number) { memcpy(to, &(uint32_t){htole32(number)}, 4); }

/* Add a stream at `at`, as it is if LZ4 cannot shorten it. Gives its end, or 0 without room. */
static size_t add_stream(Blob *frame, size_t at, Slice plain, int level) {
    if (at + 4 >= frame->size) return 0;
    char *to = frame->data + at + 4;
    const size_t room = frame->size - at - 4;
    size_t size =
        LZ4_compress_fast(plain.data, to, plain.size, LESSER(room, plain.size - 1), 10 - level);
    if (!size && plain.size > room) return 0;
    if (!size) memcpy(to, plain.data, size = plain.size);
    put_u32(frame->data + at, size);
    return at + 4 + size;
}

Blob *frame_write(const View *values, size_t width, int level, size_t *size, Fault *fault) {
    const size_t total = count_elements(values) * width;
    const size_t block = LESSER(total, LESSER(PLANE_BYTES * width, BLOCK_BYTES));
    Blob *planes = scratch_new(block, fault);
    Blob *frame = planes ? lasting_new(HEADER + total, fault) : NULL;
    if (!frame) {
        scratch_release(planes);
        return NULL;
    }
    View dense = dense_like(values, width);
    Rows rows = {values->data};
    plan_walk(&rows.walk, values, &dense, &dense);
    for (int row = 0; row < AHEAD; row++) advance(&rows.ahead, rows.walk.axes, rows.walk.rank - 1);

    size_t end = HEADER + 4 * ((total + block - 1) / block);
    for (size_t start = 0; end && start < total; start += block) {
        const size_t held = LESSER(block, total - start);
        const size_t stream = held == block ? held / width : held; /* A short block is not split. */
        put_u32(frame->data + HEADER + 4 * (start / block), end);
        shuffle(planes->data, held / width, &rows, width);
        for (size_t at = 0; end && at < held; at += stream)
            end = add_stream(frame, end, (Slice){planes->data + at, stream}, level);
    }
    scratch_release(planes);

    int flags = BLOSC_LZ4_FORMAT << 5 | BLOSC_DOSHUFFLE;
    if (!end) { /* A frame is never longer than its header and the plain values. */
        dense.data = frame->data + HEADER;
        copy_view(width, values, &dense, false);
        flags |= BLOSC_MEMCPYED;
        end = frame->size;
    }
    memcpy(
        frame->data, (uint8_t[]){BLOSC_VERSION_FORMAT, BLOSC_LZ4_VERSION_FORMAT, flags, width}, 4
    );
    put_u32(frame->data + 4, total);
    put_u32(frame->data + 8, block);
    put_u32(frame->data + 12, *size = end);
    return frame;
}
