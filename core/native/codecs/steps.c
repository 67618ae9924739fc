/* Running a step, and the steps that do not compress: checksums and the shuffle. */
#include "codecs/steps.h"

#include <inttypes.h>
#include <isa-l/crc.h>

bool reserve(size_t size, Allocate *allocate, Held *made, Fault *fault) {
    scratch_release(made->blob);
    if (!(made->blob = allocate(size, fault))) return false;
    made->bytes = (Slice){made->blob->data, size};
    return true;
}

bool check_stated(const char *name, uint64_t size, size_t limit, Fault *fault) {
    return size <= limit ||
           fail(
               fault, DAMAGED,
               "wrong size: the %s data holds %" PRIu64 " bytes where %zu are expected", name, size,
               limit
           );
}

bool run_step(const Step *step, Allocate *allocate, Held *held, Fault *fault) {
    Held made = {0};
    if (!step->undo(step, held->bytes, allocate, &made, fault)) {
        scratch_release(made.blob);
        return false;
    }
    if (made.blob) {
        scratch_release(held->blob);
        held->blob = made.blob;
    }
    held->bytes = made.bytes;
    return true;
}

bool make_lasting(Held *held, Fault *fault) {
    const Slice bytes = held->bytes;
    if (held->blob && held->blob->size - bytes.size <= bytes.size / 16 &&
        held->blob->data == bytes.data)
        return true;
    Blob *blob = lasting_new(bytes.size, fault);
    if (!blob) return false;
    if (bytes.size) memcpy(blob->data, bytes.data, bytes.size);
    scratch_release(held->blob);
    *held = (Held){{blob->data, bytes.size}, blob};
    return true;
}

typedef uint32_t Checksum(const unsigned char *data, size_t size);

uint32_t extend_crc32c(uint32_t previous, Slice bytes) {
    uint32_t crc = ~previous;
    for (size_t at = 0, part; at < bytes.size; at += part) {
        part = LESSER(bytes.size - at, 1024 * MiB); /* ISA-L takes an int for the size. */
        crc = crc32_iscsi((unsigned char *)bytes.data + at, part, crc);
    }
    return ~crc;
}

static uint32_t crc32c_of(const unsigned char *data, size_t size) {
    return extend_crc32c(0, (Slice){(const char *)data, size});
}

static uint32_t crc32_of(const unsigned char *data, size_t size) {
    return crc32_gzip_refl(0, data, size);
}

static uint32_t adler32_of(const unsigned char *data, size_t size) {
    return isal_adler32(1, data, size);
}

static bool verify(
    const char *name, Checksum *checksum, bool is_first, Slice stored, Held *made, Fault *fault
) {
    if (stored.size < 4)
        return fail(fault, DAMAGED, "truncated: too short for its %s checksum", name);
    const Slice body = made->bytes = (Slice){stored.data + 4 * is_first, stored.size - 4};
    const uint32_t stated = little_u32(is_first ? stored.data : stored.data + body.size);
    return checksum((const unsigned char *)body.data, body.size) == stated ||
           fail(fault, DAMAGED, "the %s checksum does not match", name);
}

#define UNDO_CHECKSUM(name)                                                          \
    static bool undo_##name(                                                         \
        const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault \
    ) {                                                                              \
        return verify(#name, name##_of, step->option, stored, made, fault);          \
    }
UNDO_CHECKSUM(adler32)
UNDO_CHECKSUM(crc32)
UNDO_CHECKSUM(crc32c)

WIDE_VECTORS
void unshuffle(char *to, const char *const *planes, int width, size_t first, size_t count) {
    switch (width) {
    case 1: copy_bytes(to, planes[0] + first, count); break;
    case 2: weave(to, planes, 2, first, count); break;
    case 4: weave(to, planes, 4, first, count); break;
    case 8: weave(to, planes, 8, first, count); break;
    default: weave(to, planes, width, first, count);
    }
}

static bool undo_shuffle(
    const Step *step, Slice stored, Allocate *allocate, Held *made, Fault *fault
) {
    made->bytes = stored;
    if (step->option <= 1 || !stored.size) return true;
    const size_t width = step->option, count = stored.size / width;
    if (stored.size % width)
        return fail(
            fault, DAMAGED,
            "it cannot be unshuffled: %zu bytes are no whole number of "
            "elements of %zu",
            stored.size, width
        );
    if (!check_stated("shuffled", stored.size, step->limit, fault)) return false;
    if (!reserve(stored.size, allocate, made, fault)) return false;
    char *to = made->blob->data;
    if (width <= MOST_PLANES) {
        const char *planes[MOST_PLANES];
        for (size_t byte = 0; byte < width; byte++) planes[byte] = stored.data + byte * count;
        unshuffle(to, planes, width, 0, count);
    } else {
        for (size_t at = 0; at < count; at++)
            for (size_t byte = 0; byte < width; byte++) *to++ = stored.data[byte * count + at];
    }
    return true;
}

Undo *undo_named(const char *name) {
    static const struct {
        const char *name;
        Undo *undo;
    } known[] = {
        {"adler32", undo_adler32}, {"blosc", undo_blosc}, {"crc32", undo_crc32},
        {"crc32c", undo_crc32c},   {"gzip", undo_gzip},   {"lz4", undo_lz4},
        {"shuffle", undo_shuffle}, {"zlib", undo_zlib},   {"zstd", undo_zstd},
    };
    for (size_t at = 0; at < sizeof known / sizeof *known; at++)
        if (strcmp(known[at].name, name) == 0) return known[at].undo;
    return NULL;
}
