/* compressed_segmentation: each block of a chunk is a table of labels and packed indices into it.
 *
 * Blocks are stored with x fastest and wanted with z fastest, so voxels are looked up one by one,
 * in the order of the output. Every offset comes from the data, and is checked before it is used.
 */
#include "codecs/labels.h"

#include "codecs/vectors.h"

typedef struct {
    int64_t side, blocks; /* The size of a block, and how many the chunk has. */
    int64_t start, step; /* Of the voxels wanted. */
} Axis;

typedef struct {
    const char *words;
    uint64_t length, block_voxels;
    Axis x, y, z;
} Channel;

static inline uint64_t word(const Channel *channel, uint64_t at) {
    uint32_t value;
    memcpy(&value, channel->words + 4 * at, 4);
    return value;
}

/* One row along z. `size`, that of a label, is a constant once this is inlined. */
INLINE const char *decode_row(
    const Channel *channel, int64_t x, int64_t y, char *out, int64_t count, int64_t stride,
    const int size
) {
    const Channel c = *channel; /* Or each store would make the compiler load it again. */
    const uint64_t first_block = y / c.y.side * c.x.blocks + x / c.x.side;
    const uint64_t first_voxel = y % c.y.side * c.x.side + x % c.x.side;
    const uint64_t layer = c.x.side * c.y.side;
    int64_t block = c.z.start / c.z.side, z = c.z.start % c.z.side;
    while (count) {
        const uint64_t header = 2 * (first_block + block * c.x.blocks * c.y.blocks);
        const uint64_t table = word(&c, header) & 0xFFFFFF, bits = word(&c, header) >> 24;
        const uint64_t packed = word(&c, header + 1), mask = (1ull << (bits & 63)) - 1;
        if (bits > 32 || bits & (bits - 1))
            return "a segmentation block has indices of a number of bits that is not allowed";
        if (bits && packed + (bits * c.block_voxels + 31) / 32 > c.length)
            return "truncated or damaged: a segmentation block lies past the chunk's end";
        for (; z < c.z.side && count; z += c.z.step, count--, out += stride) {
            const uint64_t bit = (z * layer + first_voxel) * bits;
            const uint64_t index = bits ? word(&c, packed + bit / 32) >> bit % 32 & mask : 0;
            const uint64_t label = table + index * (size / 4);
            if (label + size / 4 > c.length)
                return "truncated or damaged: a segmentation label lies past the chunk's end";
            memcpy(out, c.words + 4 * label, size);
        }
        const int64_t passed = z < 2 * c.z.side ? 1 : z / c.z.side;
        block += passed;
        z -= passed * c.z.side;
    }
    return NULL;
}

static const char *decode_all(const Channel *c, const View *out, char *data, int64_t size) {
    const int64_t *shape = out->shape, *strides = out->strides;
    const int64_t dense = strides[2] == size ? shape[2] * strides[2] : 0;
    for (int64_t i = 0; i < shape[0]; i++) {
        for (int64_t j = 0; j < shape[1]; j++) {
            const int64_t x = c->x.start + i * c->x.step, y = c->y.start + j * c->y.step;
            char *row = data + i * strides[0] + j * strides[1];
            for (int64_t at = 0; at < dense && j + 2 < shape[1]; at += LINE)
                __builtin_prefetch(row + 2 * strides[1] + at, 1);
            const char *problem = size == 4 ? decode_row(c, x, y, row, shape[2], strides[2], 4)
                                            : decode_row(c, x, y, row, shape[2], strides[2], 8);
            if (problem) return problem;
        }
    }
    return NULL;
}

bool decode_labels(
    Slice stored, const int64_t *block, size_t size, const int64_t *extent, const Selection *wanted,
    const View *to, Fault *fault
) {
    if (stored.size % 4 || stored.size / 4 < (size_t)extent[3])
        return fail(
            fault, DAMAGED, "truncated: %zu bytes are not the words of a segmentation chunk",
            stored.size
        );
    Axis axes[3];
    for (int at = 0; at < 3; at++) {
        const int64_t step = wanted->count[at] > 1 ? wanted->step[at] : 1;
        axes[at] = (Axis){block[at], (extent[at] - 1) / block[at] + 1, wanted->start[at], step};
    }
    const Channel whole = {stored.data, stored.size / 4, block[0] * block[1] * block[2],
                           axes[0],     axes[1],         axes[2]};
    for (int64_t at = 0; at < wanted->count[3]; at++) {
        const uint64_t start = word(&whole, wanted->start[3] + at * wanted->step[3]);
        if (start + 2 * whole.x.blocks * whole.y.blocks * whole.z.blocks > whole.length)
            return fail(
                fault, DAMAGED, "truncated: it cannot hold the headers of its segmentation blocks"
            );
        Channel channel = whole;
        channel.words += 4 * start;
        channel.length -= start;
        const char *problem = decode_all(&channel, to, to->data + at * to->strides[3], size);
        if (problem) return fail(fault, DAMAGED, "%s", problem);
    }
    return true;
}
