#include "codecs/decoder.h"
#include "codecs/vectors.h"

#define SWAP_ALL(bits)                                          \
    for (size_t at = 0; at < count; at++) {                     \
        uint##bits##_t value;                                   \
        memcpy(&value, data + at * sizeof value, sizeof value); \
        value = __builtin_bswap##bits(value);                   \
        memcpy(data + at * sizeof value, &value, sizeof value); \
    }

WIDE_VECTORS
static void swap_numbers(char *data, size_t width, size_t count) {
    switch (width) {
    case 2: SWAP_ALL(16) break;
    case 4: SWAP_ALL(32) break;
    case 8: SWAP_ALL(64) break;
    default:
        for (; count--; data += width) {
            for (char *low = data, *high = data + width - 1; low < high; low++, high--) {
                const char byte = *low;
                *low = *high;
                *high = byte;
            }
        }
    }
}

void swap_bytes(const Decoder *decoder, char *data, size_t size) {
    for (size_t number = 0; number < decoder->swap_count; number++) {
        const Swap swap = decoder->swaps[number];
        if (swap.width * swap.count == decoder->itemsize)
            swap_numbers(data, swap.width, size / swap.width);
        else
            for (size_t at = 0; at < size; at += decoder->itemsize)
                swap_numbers(data + at + swap.offset, swap.width, swap.count);
    }
}
