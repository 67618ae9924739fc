/* What a `Decoder` holds. Whoever makes one fills it in, and frees `swaps` after its last use. */
#pragma once

#include "codecs/chunk.h"
#include "codecs/steps.h"

enum { MOST_STEPS = 16 };

typedef enum {
    DENSE, /* Every chunk has the full shape, and the same strides. */
    HEADED, /* A header gives the shape, as in N5. The first axis is the fastest. */
    CLIPPED, /* A chunk has the shape of its extent. The first axis is the fastest. */
    LABELS, /* compressed_segmentation. */
} Arrangement;

/* `count` big-endian numbers of `width` bytes, from byte `offset` of each element. */
typedef struct {
    size_t offset, width, count;
} Swap;

struct Decoder {
    Arrangement arrangement;
    size_t itemsize;
    View chunk; /* Without data. Only a dense one has strides, and none is negative. */
    int64_t block[3]; /* Of labels. */
    Swap *swaps;
    size_t swap_count;
    Step steps[MOST_STEPS]; /* In the order of decoding. */
    int step_count;
};

/* Give the elements in `size` bytes the machine's byte order. */
void swap_bytes(const Decoder *decoder, char *data, size_t size);

/* The block's own shape, and the bytes after its header. */
bool read_block_header(const View *full, Slice stored, int64_t *shape, Slice *body, Fault *fault);
