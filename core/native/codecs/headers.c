/* The header of an N5 block: its mode, its rank and its shape, all big-endian. */
#include <inttypes.h>
#include <stdio.h>

#include "codecs/decoder.h"

enum { PLAIN, COUNTED, LIST_BYTES = 100 };

static const char *listed(char *text, const int64_t *shape, int rank) {
    size_t used = *text = 0;
    for (int axis = 0; axis < rank && used < LIST_BYTES; axis++)
        used +=
            snprintf(text + used, LIST_BYTES - used, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    return text;
}

static uint32_t big_u32(const char *bytes) { return __builtin_bswap32(little_u32(bytes)); }

static bool fail_truncated(Slice stored, Fault *fault) {
    return fail(fault, DAMAGED, "truncated: %zu bytes cannot hold the block's header", stored.size);
}

bool read_block_header(const View *full, Slice stored, int64_t *shape, Slice *body, Fault *fault) {
    if (!stored.size) return fail(fault, DAMAGED, "the block is empty");
    if (stored.size < 4) return fail_truncated(stored, fault);
    const int mode = big_u32(stored.data) >> 16, rank = big_u32(stored.data) & 0xFFFF;
    if (mode != PLAIN && mode != COUNTED)
        return fail(fault, DAMAGED, "the block has mode %d, so it holds no array", mode);
    if (rank != full->rank)
        return fail(
            fault, DAMAGED, "the block has %d axes where the array has %d", rank, full->rank
        );
    const size_t size = 4 + 4 * (rank + mode);
    if (stored.size < size) return fail_truncated(stored, fault);
    for (int axis = 0; axis < rank; axis++) shape[axis] = big_u32(stored.data + 4 + 4 * axis);
    char found[LIST_BYTES], most[LIST_BYTES];
    int64_t count = 1;
    for (int axis = 0; axis < rank; count *= shape[axis++])
        if (shape[axis] > full->shape[axis])
            return fail(
                fault, DAMAGED, "the block's size [%s] is over the blockSize [%s]",
                listed(found, shape, rank), listed(most, full->shape, rank)
            );
    const uint32_t stated = big_u32(stored.data + size - 4);
    if (mode == COUNTED && stated != count)
        return fail(
            fault, DAMAGED, "the block holds %" PRIu32 " values for a size of [%s]", stated,
            listed(found, shape, rank)
        );
    *body = (Slice){stored.data + size, stored.size - size};
    return true;
}
