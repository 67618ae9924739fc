/* What a thread keeps from one chunk to the next, so that it stays in the processor's caches.
 *
 * That is at most 1 MiB of buffers and 200 KiB of contexts, freed when the thread ends. No lock
 * guards them, so the child of a fork can go on using those of the thread that forked.
 */
#pragma once

#include <isa-l/igzip_lib.h>
#include <zstd.h>

#include "base/blob.h"

/* A buffer of at least `size` bytes, or NULL after a fault. */
typedef Blob *Allocate(size_t size, Fault *fault);

/* For bytes that the calling thread soon gives back to `scratch_release`. */
Allocate scratch_new;
/* For bytes that outlive the call. It has exactly `size`. */
Allocate lasting_new;

/* Takes what either gave, and NULL. */
void scratch_release(Blob *blob);

/* The calling thread's own. Neither keeps anything of one call that the next needs. */
ZSTD_DCtx *zstd_context(void);
struct inflate_state *inflate_context(void);
