#include "disk/checksums.h"

#include <endian.h>
#include <errno.h>
#include <isa-l/crc.h>
#include <sys/uio.h>

enum { BLOCK = 256 * KiB, SUM_BYTES = 4 };

static uint32_t crc_of(uint32_t seed, const void *bytes, size_t size) {
    return crc32_gzip_refl(seed, bytes, size);
}

/* As Python's `ascii` writes bytes, or a string of Latin-1. */
static void add_literal(Text *text, Slice bytes) {
    const bool has_single = memchr(bytes.data, '\'', bytes.size);
    const char quote = has_single && !memchr(bytes.data, '"', bytes.size) ? '"' : '\'';
    text_add(text, &quote, 1);
    for (const char *at = bytes.data; at < bytes.data + bytes.size; at++) {
        const unsigned char byte = *at;
        if (*at == quote || byte == '\\') text_format(text, "\\%c", byte);
        else if (byte == '\t') text_add_string(text, "\\t");
        else if (byte == '\n') text_add_string(text, "\\n");
        else if (byte == '\r') text_add_string(text, "\\r");
        else if (byte < ' ' || byte > '~') text_format(text, "\\x%02x", byte);
        else text_add(text, at, 1);
    }
    text_add(text, &quote, 1);
}

/* The format fixes it as the CRC of Python's `ascii((name, realm, generation, size, gzipped))`. */
uint32_t checksum_seed(Slice name, const char *realm, const Value *version) {
    Text identity = {0};
    text_add_string(&identity, "(b");
    add_literal(&identity, name);
    text_add_string(&identity, ", ");
    add_literal(&identity, slice_of(realm));
    text_add_string(&identity, ", ");
    add_literal(&identity, slice_of(version->generation));
    text_add_string(&identity, ", ");
    text_add_number(&identity, version->size);
    text_add_string(&identity, version->is_gzipped ? ", True)" : ", False)");
    const uint32_t seed = crc_of(0, identity.data, identity.size);
    text_free(&identity);
    return seed;
}

/* Of the joined `parts`. */
static void add_sums(
    Text *sums, uint32_t seed, int64_t start, const struct iovec *parts, int count
) {
    size_t position = 0, total = 0;
    uint32_t sum = 0;
    for (int at = 0; at < count; at++) total += parts[at].iov_len;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        for (size_t done = 0, size; done < part->iov_len; done += size) {
            if (position % BLOCK == 0)
                sum = crc_of(seed, &(uint64_t){htole64(start + position)}, sizeof(uint64_t));
            size = LESSER(part->iov_len - done, BLOCK - position % BLOCK);
            sum = crc_of(sum, (char *)part->iov_base + done, size);
            position += size;
            if (position % BLOCK == 0 || position == total)
                text_add(sums, (char *)&(uint32_t){htole32(sum)}, SUM_BYTES);
        }
    }
}

void add_checksums(Text *sums, uint32_t seed, int64_t start, Slice bytes) {
    add_sums(sums, seed, start, &(struct iovec){(void *)bytes.data, bytes.size}, 1);
}

const char *read_checked(int file, Span held, Slice sums, uint32_t seed, Span part, char *out) {
    const char *mismatch = "it does not match its checksums";
    const uint64_t length = (uint64_t)held.stop - held.start;
    if (held.start < 0 || sums.size != (length + BLOCK - 1) / BLOCK * SUM_BYTES) return mismatch;
    const size_t skip = part.start - held.start, stop = part.stop - held.start;
    const size_t first = skip - skip % BLOCK, last = LESSER(length, stop + -stop % BLOCK);
    char *margins = malloc(skip - first + last - stop + 1);
    if (!margins) abort();
    const struct iovec parts[] = {
        {margins, skip - first}, {out, stop - skip}, {margins + (skip - first), last - stop}
    };
    const ssize_t count = preadv(file, parts, 3, first);
    const char *problem = count < 0 ? strerror(errno) : mismatch;
    if (count == (ssize_t)(last - first)) {
        Text found = {0};
        add_sums(&found, seed, held.start + first, parts, 3);
        if (!memcmp(found.data, sums.data + first / BLOCK * SUM_BYTES, found.size)) problem = NULL;
        text_free(&found);
    }
    free(margins);
    return problem;
}
