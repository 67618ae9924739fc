/* The one retry policy: jittered pauses, and a deadline on progress. All of it is locked.
 *
 * Work queues for memory and for request slots, so with a dead store each batch would wait a whole
 * timeout in turn. So once a request has timed out while no other was answered, the requests right
 * behind it fail fast: they get a short timeout, until one succeeds or the queue has drained.
 */
#pragma once

#include "base/base.h"

/* What is known of one store. */
typedef struct {
    double timeout;
    double failure_timeout; /* How long to keep retrying a store that answers only with errors. */
    double last_answer, down_since, fail_fast_until;
    int64_t requests, retries, in_flight;
} Health;

/* One request, over all its attempts. */
typedef struct {
    Health *health;
    double progressed, limit, left, pause;
    double silence; /* How long an attempt may go without progress, once it has made some. */
    bool fails_fast;
    Fault failure;
} Retry;

typedef enum { HAS_FAILED, WAS_SILENT, HAS_STALLED } Setback;

void health_init(Health *health, double timeout);
void retry_begin(Retry *retry, Health *health);
/* Count an attempt that starts at `start`, and give how long to wait for its first progress. */
double retry_attempt(Retry *retry, double start);
/* The pause before the next attempt; or -1 and `fault`. `progressed` is a time, or 0 for none. */
double retry_after(
    Retry *retry, Setback setback, const char *cause, double progressed, Fault *fault
);
void retry_end(Retry *retry, bool is_answered);
