/* The attempts of a fetch from a local folder, which workers run. All of it needs the lock.
 *
 * A call to a network file system can hang for ever, so a worker shares nothing with the fetch
 * while it reads, and a watcher gives up on it at the deadline.
 */
#pragma once

#include "executor/fetch.h"

typedef struct LocalRead LocalRead;

void local_start(Fetch *fetch, double pause);
/* Its fetch has ended. It is freed now, or when its worker returns. */
void local_detach(LocalRead *read);

/* The first that waits for a worker in `lane`, or NULL. */
LocalRead *local_next(Lane lane);
/* Take it from the queue and run it, releasing the lock meanwhile. `has_core` is the worker's. */
void local_run(LocalRead *read, bool *has_core);

/* At the start, and in a forked child. */
void local_reset(void);
