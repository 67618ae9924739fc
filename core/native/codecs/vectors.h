/* What the inner loops share: how they are compiled, and how they write to memory. */
#pragma once

#include "base/base.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Compiled twice, and the loader picks the one that the processor can run. That choice is made
 * before the thread sanitizer has started, which it does not survive. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && \
    __has_attribute(target_clones)
#define WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDE_VECTORS
#endif

/* For a function whose callers pass constants, so that the compiler makes a loop for each. */
#define INLINE static inline __attribute__((always_inline))

enum {
    LINE = 64,
    STRETCH = 4096, /* Bytes that are made at once and then written: they stay in the L1 cache. */
};

/* `memcpy`, without the cost of a call if there are few bytes. */
INLINE void copy_bytes(char *restrict to, const char *restrict from, size_t size) {
    if (size < 16 || size > 4 * LINE) {
        memcpy(to, from, size);
        return;
    }
#pragma GCC unroll 1
    for (size_t at = 0; at < size - 16; at += 16) {
        memcpy(to + at, from + at, 16);
        __asm__(""); /* Or the compiler would turn the loop back into a call. */
    }
    memcpy(to + size - 16, from + size - 16, 16);
}

/* A plain store first reads the line from memory. This does not. End with `finish_streaming`. */
INLINE void stream_line(char *to, const char *from) {
#ifdef __SSE2__
    for (int part = 0; part < LINE / 16; part++)
        _mm_stream_si128((__m128i *)to + part, _mm_loadu_si128((const __m128i *)from + part));
#else
    memcpy(to, from, LINE);
#endif
}

INLINE void stream_bytes(char *to, const char *from, size_t size) {
    const size_t head = LESSER(size, -(uintptr_t)to % LINE);
    if (head) copy_bytes(to, from, head);
    to += head, from += head, size -= head;
    for (; size >= LINE; to += LINE, from += LINE, size -= LINE) stream_line(to, from);
    if (size) copy_bytes(to, from, size);
}

INLINE void finish_streaming(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Whether a row is mostly whole cache lines. Parts of lines are better written plainly. */
INLINE bool is_worth_streaming(const char *to, int64_t stride, size_t size) {
    return size >= 2 * LINE || ((uintptr_t)to | stride | size) % LINE == 0;
}
