#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

static char *make_room(Text *text, size_t more) {
    if (text->size + more >= text->room) {
        text->room = GREATER(2 * (text->size + more), 256);
        if (!(text->data = realloc(text->data, text->room))) abort();
    }
    return text->data + text->size;
}

void text_add(Text *text, const char *bytes, size_t size) {
    char *end = make_room(text, size);
    if (size) memcpy(end, bytes, size);
    end[size] = 0;
    text->size += size;
}

void text_add_string(Text *text, const char *string) { text_add(text, string, strlen(string)); }

/* Every chunk's key is made of numbers, and printf is several times slower. */
void text_add_number(Text *text, int64_t number) {
    char digits[24], *first = digits + sizeof digits;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--first = '0' + rest % 10;
    while (rest /= 10);
    if (number < 0) *--first = '-';
    text_add(text, first, digits + sizeof digits - first);
}

void text_format(Text *text, const char *format, ...) {
    va_list arguments;
    size_t size = 0;
    do { /* It usually fits at the first try, which otherwise tells its size. */
        char *end = make_room(text, size);
        va_start(arguments, format);
        size = vsnprintf(end, text->room - text->size, format, arguments);
        va_end(arguments);
    } while (text->size + size >= text->room);
    text->size += size;
}

void text_add_escaped(Text *text, Slice bytes, const char *safe) {
    static const char digits[] = "0123456789ABCDEF";
    char *end = make_room(text, 3 * bytes.size);
    for (size_t at = 0; at < bytes.size; at++) {
        const unsigned char byte = bytes.data[at], lower = byte | 0x20;
        const bool is_plain = (lower >= 'a' && lower <= 'z') || (byte >= '0' && byte <= '9');
        if (is_plain || (byte && strchr(safe, byte))) {
            *end++ = byte;
        } else {
            *end++ = '%';
            *end++ = digits[byte >> 4];
            *end++ = digits[byte & 15];
        }
    }
    *end = 0;
    text->size = end - text->data;
}

void text_clear(Text *text) {
    text->size = 0;
    if (text->data) text->data[0] = 0;
}

void text_free(Text *text) {
    free(text->data);
    *text = (Text){0};
}

char *string_copy(Slice bytes) {
    char *copy = allocate_small(bytes.size + 1);
    return bytes.size ? memcpy(copy, bytes.data, bytes.size) : copy;
}

/* The finishing step of SplitMix64, in which every bit of the input reaches every other. */
static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t size) {
    uint64_t hash = mix(seed + 0x9e3779b97f4a7c15 * (size + 1));
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, LESSER(sizeof word, size - at));
        hash = mix(hash ^ word);
    }
    return hash;
}

HumanSize human_size(int64_t size) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    HumanSize result;
    double amount = size;
    int unit = 0;
    for (; amount >= 1024; amount /= 1024) unit++;
    snprintf(result.text, sizeof result.text, "%.4g %s", amount, units[unit]);
    return result;
}
