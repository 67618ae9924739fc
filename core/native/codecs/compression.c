/* gzip, zlib, Zstandard and LZ4, never making more bytes than the caller expects. */
#include <lz4.h>
#include <zstd_errors.h>

#include "codecs/chunk.h"
#include "codecs/steps.h"

enum { TRUSTED_BYTES = 64 * MiB, TRUSTED_GROWTH = 20, USUAL_GROWTH = 32, DISCARDED = 128 * KiB };

/* One reading of a stream. What does not fit into `room` is counted and thrown away. */
typedef struct {
    const char *name;
    char *to;
    size_t room, limit, size;
} Output;

/* Decode the member or frame at the start of `rest`, and move `rest` past it. */
typedef bool ReadMember(Slice *rest, Output *output, Fault *fault);

static bool add_to(Output *output, size_t size, Fault *fault) {
    return (output->size += size) <= output->limit ||
           fail(
               fault, DAMAGED, "wrong size: the %s data holds more than %zu bytes", output->name,
               output->limit
           );
}

static bool is_padding(Slice rest) {
    for (size_t at = 0; at < rest.size; at++)
        if (rest.data[at]) return false;
    return true;
}

static bool read_members(ReadMember *read, Slice rest, Output *output, Fault *fault) {
    if (!rest.size) return fail(fault, DAMAGED, "the %s data is empty", output->name);
    do {
        if (!read(&rest, output, fault)) return false;
    } while (!is_padding(rest));
    return true;
}

/* A stream that does not state its size. If it holds more than is `likely`, or so much that it may
 * be a bomb, its end is found before it is given the memory. */
static bool undo_stream(
    const char *name, ReadMember *read, size_t likely, const Step *step, Slice stored,
    Allocate *allocate, Held *made, Fault *fault
) {
    const size_t plausible = GREATER((size_t)TRUSTED_BYTES, TRUSTED_GROWTH * stored.size);
    if (!likely) likely = GREATER((size_t)MiB, USUAL_GROWTH * stored.size);
    size_t room = LESSER(step->is_tight ? plausible : LESSER(likely, plausible), step->limit);
    for (;;) {
        if (!reserve(room, allocate, made, fault)) return false;
        Output output = {name, made->blob->data, room, step->limit};
        if (!read_members(read, stored, &output, fault)) return false;
        made->bytes.size = output.size;
        if (output.size <= room) return true;
        room = output.size;
    }
}

static const char *inflate_problem(int code) {
    switch (code) {
    case ISAL_INVALID_WRAPPER: return "its header is wrong";
    case ISAL_UNSUPPORTED_METHOD: return "its method is not deflate";
    case ISAL_INCORRECT_CHECKSUM: return "its checksum does not match";
    case ISAL_NEED_DICT: return "it needs a dictionary";
    default: return "a block is invalid";
    }
}

static bool inflate_member(int wrapper, Slice *rest, Output *output, Fault *fault) {
    struct inflate_state *state = inflate_context();
    isal_inflate_init(state);
    state->crc_flag = wrapper;
    state->next_in = (uint8_t *)rest->data;
    const uint8_t *const end = state->next_in + rest->size;
    uint8_t discarded[16 * KiB];
    while (state->block_state != ISAL_BLOCK_FINISH) {
        const size_t left = output->room - LESSER(output->size, output->room);
        const uint32_t room = left ? LESSER(left, 1024 * MiB) : sizeof discarded;
        state->next_out = left ? (uint8_t *)output->to + output->size : discarded;
        state->avail_out = room;
        const uint32_t fed = state->avail_in = LESSER(end - state->next_in, 1024 * MiB);
        const int code = isal_inflate(state);
        if (code != ISAL_DECOMP_OK)
            return fail(
                fault, DAMAGED, "the %s data is damaged: %s", output->name, inflate_problem(code)
            );
        if (!add_to(output, room - state->avail_out, fault)) return false;
        const bool is_stuck = state->avail_out == room && state->avail_in == fed;
        if (is_stuck && state->block_state != ISAL_BLOCK_FINISH)
            return fail(fault, DAMAGED, "the %s data is truncated", output->name);
    }
    /* ISA-L reads ahead into a buffer of bits. */
    const size_t left = end - state->next_in + GREATER(state->read_in_length, 0) / 8;
    *rest = (Slice){(const char *)end - left, left};
    return true;
}

static bool read_gzip(Slice *rest, Output *output, Fault *fault) {
    return inflate_member(ISAL_GZIP, rest, output, fault);
}

static bool read_zlib(Slice *rest, Output *output, Fault *fault) {
    return inflate_member(ISAL_ZLIB, rest, output, fault);
}

bool undo_gzip(const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault) {
    /* A member ends with its size, and most data is one member. */
    const size_t likely = stored.size >= 4 ? little_u32(stored.data + stored.size - 4) : 0;
    return undo_stream("gzip", read_gzip, likely, step, stored, allocate, made, fault);
}

bool undo_zlib(const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault) {
    return undo_stream("zlib", read_zlib, 0, step, stored, allocate, made, fault);
}

Blob *gunzip(Slice stored, size_t limit, Slice *content, Fault *fault) {
    Held held = {stored};
    if (run_step(&(Step){undo_gzip, limit}, lasting_new, &held, fault) &&
        make_lasting(&held, fault)) {
        *content = held.bytes;
        return held.blob;
    }
    blob_release(held.blob);
    return NULL;
}

static bool fail_zstd(size_t code, Fault *fault) {
    if (ZSTD_getErrorCode(code) == ZSTD_error_memory_allocation)
        return fail(fault, NO_MEMORY, "no memory for the window of a zstd frame");
    return fail(
        fault, DAMAGED, "the zstd data is damaged or truncated: %s", ZSTD_getErrorName(code)
    );
}

/* This needs a window of up to 128 MiB, which the thread's own context would keep. */
static bool measure_frame(Slice frame, Output *output, Fault *fault) {
    Blob *discarded = scratch_new(DISCARDED, fault);
    if (!discarded) return false;
    ZSTD_DCtx *context = ZSTD_createDCtx();
    ZSTD_inBuffer in = {frame.data, frame.size, 0};
    bool ok = context || fail(fault, NO_MEMORY, "no memory for a zstd context");
    for (size_t code = 1; ok && code;) {
        ZSTD_outBuffer out = {discarded->data, DISCARDED, 0};
        code = ZSTD_decompressStream(context, &out, &in);
        if (ZSTD_isError(code)) ok = fail_zstd(code, fault);
        else if (code && !out.pos && in.pos == in.size)
            ok = fail(fault, DAMAGED, "the zstd data is truncated");
        else ok = add_to(output, out.pos, fault);
    }
    ZSTD_freeDCtx(context);
    scratch_release(discarded);
    return ok;
}

static bool read_zstd(Slice *rest, Output *output, Fault *fault) {
    const Slice frame = {rest->data, ZSTD_findFrameCompressedSize(rest->data, rest->size)};
    if (ZSTD_getErrorCode(frame.size) == ZSTD_error_srcSize_wrong)
        return fail(fault, DAMAGED, "the zstd data is truncated");
    if (ZSTD_isError(frame.size)) return fail_zstd(frame.size, fault);
    *rest = (Slice){rest->data + frame.size, rest->size - frame.size};
    if (output->size > output->room) return measure_frame(frame, output, fault);
    const size_t made = ZSTD_decompressDCtx(
        zstd_context(), output->to + output->size, output->room - output->size, frame.data,
        frame.size
    );
    if (!ZSTD_isError(made)) return add_to(output, made, fault);
    if (ZSTD_getErrorCode(made) != ZSTD_error_dstSize_tooSmall) return fail_zstd(made, fault);
    if (output->room == output->limit) return add_to(output, output->limit + 1, fault);
    /* A frame that would have fitted after all is damaged, and nothing of it was written. */
    return measure_frame(frame, output, fault) &&
           (output->size > output->room || fail_zstd(made, fault));
}

bool undo_zstd(const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault) {
    const unsigned long long stated = ZSTD_getFrameContentSize(stored.data, stored.size);
    if (!stated || stated == ZSTD_CONTENTSIZE_UNKNOWN || stated == ZSTD_CONTENTSIZE_ERROR ||
        ZSTD_findFrameCompressedSize(stored.data, stored.size) != stored.size)
        return undo_stream("zstd", read_zstd, 0, step, stored, allocate, made, fault);
    if (!check_stated("zstd", stated, step->limit, fault)) return false;
    if (!reserve(stated, allocate, made, fault)) return false;
    made->bytes.size =
        ZSTD_decompressDCtx(zstd_context(), made->blob->data, stated, stored.data, stored.size);
    return !ZSTD_isError(made->bytes.size) || fail_zstd(made->bytes.size, fault);
}

/* numcodecs' form: a 4-byte length, then one bare block. */
bool undo_lz4(const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault) {
    if (stored.size <= 4) return fail(fault, DAMAGED, "the lz4 block is truncated");
    const uint32_t size = little_u32(stored.data);
    if (!check_stated("lz4", size, step->limit, fault)) return false;
    if (size <= INT32_MAX && stored.size <= INT32_MAX) {
        if (!reserve(size, allocate, made, fault)) return false;
        const int found =
            LZ4_decompress_safe(stored.data + 4, made->blob->data, stored.size - 4, size);
        if (found == (int)size) return true;
    }
    return fail(fault, DAMAGED, "the lz4 data is damaged or truncated");
}
