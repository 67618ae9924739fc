#include "codecs/scratch.h"

#include <pthread.h>

#include "codecs/vectors.h"

enum { SLOTS = 4, KEPT_BYTES = 1 * MiB };

/* The address sanitizer sees the ends of a buffer only if it is new, and of the size asked for. */
#ifdef __SANITIZE_ADDRESS__
enum { LARGEST_KEPT = 0 };
#else
enum { LARGEST_KEPT = 512 * KiB };
#endif

typedef struct {
    Blob *kept[SLOTS]; /* The most recently used is last. */
    int count;
    size_t bytes;
    ZSTD_DCtx *zstd;
    struct inflate_state *inflate;
} Workspace;

static pthread_key_t key;

static void free_workspace(void *given) {
    Workspace *own = given;
    while (own->count) blob_release(own->kept[--own->count]);
    ZSTD_freeDCtx(own->zstd);
    free(own->inflate);
    free(own);
}

__attribute__((constructor)) static void make_key(void) {
    if (pthread_key_create(&key, free_workspace)) abort();
}

static Workspace *workspace(void) {
    Workspace *own = pthread_getspecific(key);
    if (!own) pthread_setspecific(key, own = allocate_small(sizeof *own));
    return own;
}

static Blob *take(Workspace *own, int slot) {
    Blob *blob = own->kept[slot];
    own->bytes -= blob->size;
    for (own->count--; slot < own->count; slot++) own->kept[slot] = own->kept[slot + 1];
    return blob;
}

Blob *lasting_new(size_t size, Fault *fault) {
    Blob *blob = blob_new(size);
    if (!blob) fail(fault, NO_MEMORY, "no memory for %zu bytes", size);
    return blob;
}

Blob *scratch_new(size_t size, Fault *fault) {
    if (!size || size > LARGEST_KEPT) return lasting_new(size, fault);
    Workspace *own = workspace();
    int best = -1;
    for (int slot = 0; slot < own->count; slot++) {
        const size_t room = own->kept[slot]->size;
        if (room >= size && (best < 0 || room <= own->kept[best]->size)) best = slot;
    }
    if (best >= 0) return take(own, best);
    /* Not from the pool, where a buffer that is kept would pin a whole huge page. */
    void *data;
    if (posix_memalign(&data, LINE, size)) return lasting_new(size, fault);
    Blob *blob = allocate_small(sizeof *blob);
    blob->data = data;
    blob->size = size;
    atomic_init(&blob->references, 1);
    return blob;
}

void scratch_release(Blob *blob) {
    if (!blob || blob->segment || blob->size > LARGEST_KEPT) {
        blob_release(blob);
        return;
    }
    Workspace *own = workspace();
    while (own->count == SLOTS || own->bytes + blob->size > KEPT_BYTES) blob_release(take(own, 0));
    own->kept[own->count++] = blob;
    own->bytes += blob->size;
}

ZSTD_DCtx *zstd_context(void) {
    Workspace *own = workspace();
    if (!own->zstd && !(own->zstd = ZSTD_createDCtx())) abort(); /* As `allocate_small` does. */
    return own->zstd;
}

struct inflate_state *inflate_context(void) {
    Workspace *own = workspace();
    if (!own->inflate) own->inflate = allocate_small(sizeof *own->inflate);
    return own->inflate;
}
