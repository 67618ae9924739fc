/* The disk cache's part in a fetch: look on the disk, ask the store, and write what it has sent.
 *
 * The cache is never trusted to say what is current, or who may read it: mounts with other
 * credentials share it. A read that is pinned to a generation needs no request once the store has
 * served the object to this mount. Any other asks the store whether the generation on disk still
 * holds, unless this mount has heard so recently enough. Whatever goes wrong with the disk, the
 * read goes to the store.
 *
 * A fetch ends only once its bytes are written. So they count against the memory for fetches until
 * then, and whatever has been read is on the disk. Those that arrive together share a transaction.
 *
 * All of it needs the lock. The fetch may be gone after any of these calls.
 */
#pragma once

#include "executor/fetch.h"

typedef struct DiskStage DiskStage;

void stage_start(Fetch *fetch);
/* The store has answered. This takes over `reply`. */
void stage_take_reply(DiskStage *stage, Value *reply);
/* The store's request has failed. True if the stage has made another. */
bool stage_recover(DiskStage *stage, const Fault *fault);
/* Its fetch has ended. It is freed now, or when its worker returns. */
void stage_detach(DiskStage *stage);
