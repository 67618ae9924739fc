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
    _Atomic int64_t sent, received; /* Bytes of the two bodies. */
    Ending ending;
    /* Locked. */
    pthread_cond_t changed;
    int64_t given; /* How much of the body `exchange_send` has been given. */
    const Slice *piece; /* The one that is being sent. */
    size_t piece_sent;
    bool is_running, is_starved;
} Exchange;

/* The caller has filled in the request and the limits. False if there is no thread for it. */
bool exchange_start(Exchange *exchange);
/* Give the next `size` bytes of the body, before the start or when all earlier ones are `sent`.
 * The caller keeps `pieces` and their bytes until these are `sent` too, or it has ended. */
void exchange_send(Exchange *exchange, const Slice *pieces, int64_t size);
/* True once it has ended, after which the caller owns all of it again. If the caller `can_send`,
 * this also returns as soon as more of the body is needed. */
bool exchange_wait(Exchange *exchange, double seconds, bool can_send);
/* From any thread. */
void exchange_cancel(Exchange *exchange);
