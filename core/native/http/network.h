/* The threads that run transfers. Each has a pool of connections, shared by all stores. */
#pragma once

#include "http/transfer.h"

/* These three need the lock. `ended` follows each start, also after a cancellation. */
bool network_start(Transfer *transfer); /* False if there is no thread, and none can be made. */
void network_cancel(Transfer *transfer);
void network_resume(Transfer *transfer);

/* Stop all threads outside libcurl and OpenSSL, whose locks a forked child would find taken and
 * whose state is freed at exit. Call it without the lock. */
void network_pause(void);
void network_unpause(void);
/* In a forked child, which has none of the threads. */
void network_forget(void);
