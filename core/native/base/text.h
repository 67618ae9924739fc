/* Growing strings. A zeroed one is empty. */
#pragma once

#include "base/base.h"

typedef struct {
    char *data; /* NULL, or followed by a null character. */
    size_t size, room;
} Text;

void text_add(Text *text, const char *bytes, size_t size);
void text_add_string(Text *text, const char *string);
void text_add_number(Text *text, int64_t number);
__attribute__((format(printf, 2, 3))) void text_format(Text *text, const char *format, ...);
/* Percent-encodes all but letters, digits and the characters in `safe`. */
void text_add_escaped(Text *text, Slice bytes, const char *safe);
void text_clear(Text *text);
void text_free(Text *text);

static inline const char *text_string(const Text *text) { return text->data ? text->data : ""; }
static inline Slice slice_of(const char *string) { return (Slice){string, strlen(string)}; }

/* A copy to `free`, followed by a null character. */
char *string_copy(Slice bytes);

/* Not for secrets. Pass one result as the `seed` of the next to hash several things together. */
uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t size);

/* As `human_size` in `core/base/limits.py`. */
typedef struct {
    char text[24];
} HumanSize;
HumanSize human_size(int64_t size);
