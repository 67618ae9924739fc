/* compressed_segmentation: each block of a chunk is a table of labels and packed indices into it.
 *
 * Blocks are stored with x fastest and wanted with z fastest, so voxels are looked up one by one,
 * in the order of the output. Every offset comes from the data, and is checked before it is used.
 */
#include "kernels.h"

typedef struct {
    Py_ssize_t side, blocks; /* The size of a block, and how many the chunk has. */
    Py_ssize_t start, step;  /* Of the voxels wanted. */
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
static inline __attribute__((always_inline)) const char *decode_row(
    const Channel *channel, Py_ssize_t x, Py_ssize_t y, char *out, Py_ssize_t count,
    Py_ssize_t stride, const int size
) {
    const Channel c = *channel; /* Or each store would make the compiler load it again. */
    const uint64_t first_block = y / c.y.side * c.x.blocks + x / c.x.side;
    const uint64_t first_voxel = y % c.y.side * c.x.side + x % c.x.side;
    const uint64_t layer = c.x.side * c.y.side;
    Py_ssize_t block = c.z.start / c.z.side, z = c.z.start % c.z.side;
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
        const Py_ssize_t passed = z < 2 * c.z.side ? 1 : z / c.z.side;
        block += passed;
        z -= passed * c.z.side;
    }
    return NULL;
}

static const char *decode_all(const Channel *c, const Py_buffer *out) {
    const Py_ssize_t *shape = out->shape, *strides = out->strides;
    const Py_ssize_t dense = strides[2] == out->itemsize ? shape[2] * strides[2] : 0;
    for (Py_ssize_t i = 0; i < shape[0]; i++) {
        for (Py_ssize_t j = 0; j < shape[1]; j++) {
            const Py_ssize_t x = c->x.start + i * c->x.step, y = c->y.start + j * c->y.step;
            char *row = (char *)out->buf + i * strides[0] + j * strides[1];
            for (Py_ssize_t at = 0; at < dense && j + 2 < shape[1]; at += LINE)
                __builtin_prefetch(row + 2 * strides[1] + at, 1);
            const char *problem = out->itemsize == 4
                ? decode_row(c, x, y, row, shape[2], strides[2], 4)
                : decode_row(c, x, y, row, shape[2], strides[2], 8);
            if (problem) return problem;
        }
    }
    return NULL;
}

static int lies_within(const Axis *axis, Py_ssize_t count) {
    const Py_ssize_t most = INT32_MAX;
    return 0 < axis->side && axis->side <= most && 0 < axis->blocks && axis->blocks <= most &&
           0 <= axis->start && axis->start <= most && 0 < axis->step && axis->step <= most &&
           0 < count && count <= most &&
           axis->start + (count - 1) * axis->step < axis->side * axis->blocks;
}

static const char *check(const Channel *c, const Py_buffer *out, const Py_buffer *words) {
    if (out->ndim != 3 || (out->itemsize != 4 && out->itemsize != 8) ||
        !PyBuffer_IsContiguous(words, 'C') || !lies_within(&c->x, out->shape[0]) ||
        !lies_within(&c->y, out->shape[1]) || !lies_within(&c->z, out->shape[2]) ||
        (double)c->x.side * c->y.side * c->z.side > UINT32_MAX)
        return "the voxels wanted do not fit the segmentation chunk";
    if (2.0 * c->x.blocks * c->y.blocks * c->z.blocks > c->length)
        return "truncated: it cannot hold the headers of its segmentation blocks";
    return NULL;
}

PyObject *decode_labels(PyObject *module, PyObject *arguments) {
    PyObject *target, *source;
    Py_buffer out, words;
    Channel c;
#define FIELDS(axis) &axis.side, &axis.blocks, &axis.start, &axis.step
    if (!PyArg_ParseTuple(arguments, "OO((nnnn)(nnnn)(nnnn))", &target, &source,
                          FIELDS(c.x), FIELDS(c.y), FIELDS(c.z)))
        return NULL;
    if (!hold_buffers(target, &out, source, &words)) return NULL;
    c.words = words.buf;
    c.length = words.len / 4;
    const char *problem = check(&c, &out, &words);
    if (!problem) {
        c.block_voxels = c.x.side * c.y.side * c.z.side;
        Py_BEGIN_ALLOW_THREADS
        problem = decode_all(&c, &out);
        Py_END_ALLOW_THREADS
    }
    return release_buffers(&out, &words, problem);
}
