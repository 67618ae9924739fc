#include "base/blob.h"

#include <pthread.h>
#include <sys/mman.h>

enum {
    PAGE = 4 * KiB,
    BLOCK = 2 * MiB, /* A huge page: the unit in which the kernel gives and takes memory. */
    SEGMENT = 1024 * MiB,
    PAGES = SEGMENT / PAGE,
    PAGES_PER_BLOCK = BLOCK / PAGE,
    MOST_POOLED = 512 * MiB,
    LEAST_LARGE = 256 * KiB,
};

/* The address sanitizer sees the ends of a buffer only if it comes from malloc. */
#ifdef __SANITIZE_ADDRESS__
enum { IS_POOLING = false };
#else
enum { IS_POOLING = true };
#endif

/* A stretch of address space, handed out first-fit so that touched memory is used again. */
typedef struct Segment {
    struct Segment *next;
    char *memory;
    bool is_for_large; /* Small buffers live apart, or they would split the room for large ones. */
    size_t first_free; /* No page before this one is free. */
    size_t too_many; /* No free run is this long. */
    uint64_t taken[PAGES / 64];
    uint16_t users[SEGMENT / BLOCK];
    bool is_idle[SEGMENT / BLOCK]; /* Touched, but without a user. */
} Segment;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Segment *segments;
static size_t taken_pages, busy_blocks, idle_blocks;

void pool_lock(void) { pthread_mutex_lock(&lock); }
void pool_unlock(void) { pthread_mutex_unlock(&lock); }

static size_t pages_for(size_t size) { return (size + PAGE - 1) / PAGE; }

/* The first page from `page` on that is `taken` or not, or else `end`. */
static size_t next_page(const Segment *segment, size_t page, size_t end, bool taken) {
    for (; page < end; page += 64 - page % 64) {
        const uint64_t word = segment->taken[page / 64];
        const uint64_t found = (taken ? word : ~word) >> page % 64;
        if (found) return LESSER(end, page + __builtin_ctzll(found));
    }
    return end;
}

static size_t find_run(Segment *segment, size_t count) {
    if (count >= segment->too_many) return PAGES;
    size_t first = segment->first_free = next_page(segment, segment->first_free, PAGES, false);
    while (first + count <= PAGES) {
        const size_t end = next_page(segment, first, first + count, true);
        if (end == first + count) return first;
        first = next_page(segment, end, PAGES, false);
    }
    segment->too_many = count;
    return PAGES;
}

static void mark(Segment *segment, size_t first, size_t count, bool taken) {
    const size_t end = first + count;
    for (size_t page = first, run; page < end; page += run) {
        run = LESSER(64 - page % 64, end - page);
        segment->taken[page / 64] ^= UINT64_MAX >> (64 - run) << page % 64;
    }
    for (size_t block = first / PAGES_PER_BLOCK; block <= (end - 1) / PAGES_PER_BLOCK; block++) {
        if (taken && segment->users[block]++ == 0) {
            idle_blocks -= segment->is_idle[block];
            segment->is_idle[block] = false;
            busy_blocks++;
        } else if (!taken && --segment->users[block] == 0) {
            segment->is_idle[block] = true;
            idle_blocks++;
            busy_blocks--;
        }
    }
    taken_pages = taken ? taken_pages + count : taken_pages - count;
}

static Segment *new_segment(bool is_for_large) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, (size_t)SEGMENT + BLOCK, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    Segment *segment = allocate_small(sizeof *segment);
    segment->memory = memory + -(uintptr_t)memory % BLOCK;
    segment->is_for_large = is_for_large;
    segment->too_many = SIZE_MAX;
    madvise(segment->memory, SEGMENT, MADV_HUGEPAGE); /* The kernel may lack huge pages. */
    return segment;
}

static void take_from_pool(Blob *blob) {
    const size_t count = pages_for(blob->size);
    const bool is_large = blob->size >= LEAST_LARGE;
    pool_lock();
    for (Segment **at = &segments; *at || (*at = new_segment(is_large)); at = &(*at)->next) {
        const size_t first = (*at)->is_for_large == is_large ? find_run(*at, count) : PAGES;
        if (first < PAGES) {
            mark(blob->segment = *at, first, count, true);
            blob->data = (*at)->memory + first * PAGE;
            break;
        }
    }
    pool_unlock();
}

Blob *blob_new(size_t size) {
    Blob *blob = allocate_small(sizeof *blob);
    blob->size = size;
    atomic_init(&blob->references, 1);
    if (IS_POOLING && size >= LEAST_POOLED && size <= MOST_POOLED) take_from_pool(blob);
    if (!blob->data && size <= PTRDIFF_MAX) blob->data = malloc(GREATER(size, 1));
    if (blob->data) return blob;
    free(blob);
    return NULL;
}

Blob *blob_copy(Slice bytes) {
    Blob *blob = blob_new(bytes.size);
    if (blob && bytes.size) memcpy(blob->data, bytes.data, bytes.size);
    return blob;
}

Blob *blob_hold(Blob *blob) {
    if (blob) atomic_fetch_add(&blob->references, 1);
    return blob;
}

void blob_release(Blob *blob) {
    if (!blob || atomic_fetch_sub(&blob->references, 1) > 1) return;
    Segment *segment = blob->segment;
    if (segment) {
        const size_t first = (blob->data - segment->memory) / PAGE;
        pool_lock();
        mark(segment, first, pages_for(blob->size), false);
        segment->first_free = LESSER(segment->first_free, first);
        segment->too_many = SIZE_MAX;
        pool_unlock();
    } else {
        free(blob->data);
    }
    free(blob);
}

void pool_usage(size_t *taken, size_t *gaps) {
    pool_lock();
    *taken = taken_pages * PAGE;
    *gaps = busy_blocks * BLOCK - *taken;
    pool_unlock();
}

/* The last blocks go first, since first-fit would reuse them last. */
static void shrink_from(Segment *segment, size_t keep) {
    if (!segment || idle_blocks <= keep) return;
    shrink_from(segment->next, keep);
    for (size_t block = SEGMENT / BLOCK; block-- && idle_blocks > keep;) {
        if (!segment->is_idle[block]) continue;
        madvise(segment->memory + block * BLOCK, BLOCK, MADV_DONTNEED);
        segment->is_idle[block] = false;
        idle_blocks--;
    }
}

void pool_shrink(size_t keep) {
    pool_lock();
    shrink_from(segments, keep / BLOCK);
    pool_unlock();
}
