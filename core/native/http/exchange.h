/* One request of any kind, for a thread that waits for it: listings, writes and the like.
 *
 * It is tried once, unless it stalls. Call these functions without the lock.
 */
#pragma once

#include "http/transfer.h"

typedef struct {
    Transfer transfer;
    size_t limit; /* How much of the body to keep. */
    int64_t counted; /* How much of one without a stated length to receive, to learn its size. */
    Text body;
    _Atomic int64_t received;
    Ending ending;
    /* Locked. */
    pthread_cond_t changed;
    Slice unsent;
    bool is_running, is_starved;
} Exchange;

/* The caller has filled in the request and the limits. False if there is no thread for it. */
bool exchange_start(Exchange *exchange);
/* Send the next bytes of the body, and return once they are not needed any more. */
void exchange_send(Exchange *exchange, Slice bytes);
/* True once it has ended, after which the caller owns all of it again. */
bool exchange_wait(Exchange *exchange, double seconds);
/* From any thread. */
void exchange_cancel(Exchange *exchange);
