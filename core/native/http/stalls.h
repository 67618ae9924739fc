/* Telling a reply that has stalled from a store, or a process, that is merely slow.
 *
 * A reply has stalled if it is silent for much longer than recent ones were, while the store
 * answers other requests. Its request is then reissued. If the store answers no others, only one
 * request at a time is reissued, as a probe. Thresholds are higher until a reissue has helped.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/list.h"

enum { STALL_SAMPLES = 128 };

/* The times of one attempt. Only its own thread writes them. */
typedef struct {
    Link suspect;
    double sent; /* When the request went out, or 0. */
    _Atomic double last_received;
    double longest_wait; /* For the head of the reply, or for more of its body. */
} Pace;

/* Judges requests of one kind, which must be safe to send twice. Any thread may use it. */
typedef struct {
    pthread_mutex_t lock;
    double waits[STALL_SAMPLES], answer_times[STALL_SAMPLES];
    size_t answers, answers_when_sorted;
    Link suspects;
    double usual, budget, newest_answered, proven_until, last_probe;
} Stalls;

void stalls_init(Stalls *stalls);
void pace_sent(Pace *pace, double now);
void pace_received(Pace *pace, double now);

/* The silence for which the attempt should be cut, after so many `reissues`; or else 0. */
double stalls_judge(Stalls *stalls, Pace *pace, int reissues, double now);

/* Call it when an attempt ends. `after_stall` is the silence for which the last was cut, or 0. */
void stalls_end(Stalls *stalls, Pace *pace, bool is_answered, double after_stall);
