#include "codecs/frames.h"

#include <blosc.h>
#include <lz4.h>

enum { HEADER = BLOSC_MIN_HEADER_LENGTH, LARGEST_BLOCK = 4 * MiB, FEWEST_SPLIT = 128 };
enum { RESERVED = 0x8, UNSPLIT = 0x10 };

static bool fail_damaged(Fault *fault) {
    return fail(fault, DAMAGED, "the blosc data is damaged or truncated");
}

static bool is_usual(const Frame *frame) {
    const int codec = frame->flags >> 5, width = frame->width;
    return frame->stored.data[1] == 1 && /* The version of the codec's format. */
           (codec == BLOSC_LZ4_FORMAT || codec == BLOSC_ZSTD_FORMAT) &&
           !(frame->flags & (BLOSC_MEMCPYED | BLOSC_DOBITSHUFFLE | RESERVED)) &&
           width <= MOST_PLANES && !(width & (width - 1)) && frame->block <= LARGEST_BLOCK &&
           frame->block % width == 0 && frame->size % width == 0;
}

bool frame_open(Frame *frame, Slice stored, size_t limit, Fault *fault) {
    if (stored.size < HEADER)
        return fail(
            fault, DAMAGED, "the blosc frame is truncated: %zu bytes cannot hold its header",
            stored.size
        );
    const size_t size = little_u32(stored.data + 4), block = little_u32(stored.data + 8);
    const size_t length = little_u32(stored.data + 12);
    if (length > stored.size)
        return fail(
            fault, DAMAGED, "the blosc frame is truncated: it has %zu of %zu bytes", stored.size,
            length
        );
    if (length < HEADER) return fail(fault, DAMAGED, "the blosc header is damaged");
    if (!check_stated("blosc", size, limit, fault)) return false;
    const unsigned char *header = (const unsigned char *)stored.data;
    *frame = (Frame){{stored.data, length}, size, block, header[2], header[3]};
    if (!size) return true;
    if (header[0] != BLOSC_VERSION_FORMAT || !frame->width || !block || block > size ||
        size > BLOSC_MAX_BUFFERSIZE || length > INT32_MAX)
        return fail_damaged(fault);
    const size_t table = 4 * ((size + block - 1) / block);
    if (frame->flags & BLOSC_MEMCPYED ? length != HEADER + size : length < HEADER + table)
        return fail_damaged(fault);
    if (!is_usual(frame)) return true;
    frame->planes = frame->flags & BLOSC_DOSHUFFLE ? frame->width : 1;
    return (frame->scratch = scratch_new(block, fault));
}

void frame_close(Frame *frame) { scratch_release(frame->scratch); }

const char *frame_plain_bytes(const Frame *frame) {
    return frame->flags & BLOSC_MEMCPYED ? frame->stored.data + HEADER : NULL;
}

static bool decompress(const Frame *frame, Slice packed, char *to, size_t size) {
    if (frame->flags >> 5 == BLOSC_LZ4_FORMAT)
        return LZ4_decompress_safe(packed.data, to, packed.size, size) == (int)size;
    return ZSTD_decompressDCtx(zstd_context(), to, size, packed.data, packed.size) == size;
}

/* Make the block that holds byte `offset` the present one. */
static bool load_block(Frame *frame, size_t offset) {
    const size_t number = offset / frame->block, start = number * frame->block;
    const size_t size = LESSER(frame->block, frame->size - start);
    const bool is_split =
        !(frame->flags & UNSPLIT) && size == frame->block && size / frame->width >= FEWEST_SPLIT;
    const int parts = is_split ? frame->width : 1;
    const size_t each = size / parts;
    frame->start = frame->stop = 0;
    for (int plane = 0; plane < frame->planes; plane++)
        frame->plane[plane] = frame->scratch->data + plane * (size / frame->planes);
    size_t at = little_u32(frame->stored.data + HEADER + 4 * number);
    for (int part = 0; part < parts; part++) {
        if (at + 4 > frame->stored.size) return false;
        const Slice packed = {frame->stored.data + at + 4, little_u32(frame->stored.data + at)};
        char *to = frame->scratch->data + part * each;
        if ((at += 4 + packed.size) > frame->stored.size) return false;
        if (packed.size == each && parts == frame->planes) frame->plane[part] = packed.data;
        else if (packed.size == each) memcpy(to, packed.data, each);
        else if (!decompress(frame, packed, to, each)) return false;
    }
    frame->start = start, frame->stop = start + size;
    return true;
}

/* Blosc counts in elements of the frame's own width, which need not be those of the array. */
static bool read_with_blosc(Frame *frame, size_t offset, size_t size, char *to, Fault *fault) {
    const char *stored = frame->stored.data;
    const size_t width = frame->width;
    if (size == frame->size)
        return blosc_decompress_ctx(stored, to, size, 1) == (int)size || fail_damaged(fault);
    if (offset % width == 0 && size % width == 0)
        return blosc_getitem(stored, offset / width, size / width, to) == (int)size ||
               fail_damaged(fault);
    Blob *whole = scratch_new(frame->size, fault);
    const bool ok = whole && read_with_blosc(frame, 0, frame->size, whole->data, fault);
    if (ok) memcpy(to, whole->data + offset, size);
    scratch_release(whole);
    return ok;
}

bool frame_read(Frame *frame, size_t offset, size_t size, char *to, Fault *fault) {
    if (!frame->planes) return !size || read_with_blosc(frame, offset, size, to, fault);
    const size_t uneven = frame->planes - 1, shift = __builtin_ctz(frame->planes);
    for (size_t part; size; size -= part, offset += part, to += part) {
        if ((offset < frame->start || offset >= frame->stop) && !load_block(frame, offset))
            return fail_damaged(fault);
        const size_t within = offset - frame->start;
        part = within & uneven ? 0 : LESSER(size, frame->stop - offset) & ~uneven;
        if (part) unshuffle(to, frame->plane, frame->planes, within >> shift, part >> shift);
        else *to = frame->plane[within & uneven][within >> shift], part = 1;
    }
    return true;
}

/* Whole lines of the present block go from its planes to memory through nothing but registers. */
INLINE void stream_lines(char *to, const Frame *frame, int planes, size_t offset, size_t size) {
    const char *from[MOST_PLANES];
    for (int plane = 0; plane < planes; plane++)
        from[plane] = frame->plane[plane] + (offset - frame->start) / planes;
    for (size_t at = 0; at < size; at += 2 * LINE) {
        _Alignas(LINE) char lines[2 * LINE];
        weave(lines, from, planes, at / planes, sizeof lines / planes);
        stream_line(to + at, lines);
        stream_line(to + at + LINE, lines + LINE);
    }
}

INLINE bool stream_row(Frame *frame, size_t offset, size_t size, char *to, Fault *fault) {
    if (offset >= frame->start && offset + size <= frame->stop && (uintptr_t)to % LINE == 0 &&
        size % (2 * LINE) == 0 && !(offset & (frame->planes - 1))) {
        switch (frame->planes) {
        case 1: stream_lines(to, frame, 1, offset, size); return true;
        case 2: stream_lines(to, frame, 2, offset, size); return true;
        case 4: stream_lines(to, frame, 4, offset, size); return true;
        }
    }
    _Alignas(LINE) char made[STRETCH];
    for (size_t at = 0; at < size; at += STRETCH) {
        const size_t part = LESSER(STRETCH, size - at);
        if (!frame_read(frame, offset + at, part, made, fault)) return false;
        stream_bytes(to + at, made, part);
    }
    return true;
}

WIDE_VECTORS
bool frame_place(
    Frame *frame, size_t offset, const Walk *walk, size_t size, const View *to, Fault *fault
) {
    const int rank = walk->rank - 2;
    const Axis rows = walk->axes[rank];
    const bool streams = is_far_flung(to) && is_worth_streaming(to->data, rows.to, size);
    bool ok = true;
    Cursor at;
    start_walk(&at, rank);
    do {
        for (int64_t row = 0; ok && row < rows.count; row++) {
            const size_t source = offset + at.from + row * rows.from;
            char *target = to->data + at.to + row * rows.to;
            ok = streams ? stream_row(frame, source, size, target, fault)
                         : frame_read(frame, source, size, target, fault);
        }
    } while (ok && advance(&at, walk->axes, rank));
    finish_streaming();
    return ok;
}

bool undo_blosc(const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault) {
    Frame frame;
    if (!frame_open(&frame, stored, step->limit, fault)) return false;
    const bool ok = reserve(frame.size, allocate, made, fault) &&
                    frame_read(&frame, 0, frame.size, made->blob->data, fault);
    frame_close(&frame);
    return ok;
}
