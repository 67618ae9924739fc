#include "executor/retry.h"

#include <math.h>

#include "base/text.h"

enum { OUTAGE_REQUESTS = 8 };
static const double FIRST_PAUSE = 0.02, LONGEST_PAUSE = 2, REISSUE_AFTER = 15;

static double short_timeout(const Health *health) {
    return LESSER(health->timeout, GREATER(0.25, health->timeout / 30));
}

void health_init(Health *health, double timeout) {
    *health = (Health){timeout, timeout, -INFINITY, -INFINITY, -INFINITY};
}

void retry_begin(Retry *retry, Health *health) {
    retry->health = health;
    retry->progressed = monotonic();
    retry->fails_fast = retry->progressed < health->fail_fast_until;
    retry->limit = retry->fails_fast ? short_timeout(health) : health->timeout;
    retry->pause = FIRST_PAUSE;
    retry->failure.kind = NO_FAULT;
    /* The first silent attempt is retried early, since perhaps only its connection is dead. */
    retry->silence = LESSER(retry->limit, GREATER(REISSUE_AFTER, retry->limit / 4));
    health->in_flight++;
}

double retry_attempt(Retry *retry, double start) {
    retry->health->requests++;
    retry->left = retry->progressed + retry->limit - start;
    return LESSER(retry->left, retry->silence);
}

static void give_up(Retry *retry, double now, Fault *fault) {
    Health *health = retry->health;
    const bool is_silent = !retry->failure.kind;
    /* One object that keeps failing says nothing of the others. */
    const bool is_outage = is_silent || health->in_flight >= OUTAGE_REQUESTS;
    if (!retry->fails_fast && is_outage && health->last_answer < now - health->timeout / 2)
        health->down_since = now;
    if (now < health->down_since + health->timeout)
        health->fail_fast_until = now + short_timeout(health);
    if (!is_silent) {
        fail(fault, STORE_FAILED, "the store keeps failing: %.200s", retry->failure.text);
    } else if (retry->limit < health->timeout) {
        fail(
            fault, TIMED_OUT,
            "timed out: no answer from the store for %g s, after none to "
            "another request for %g s",
            retry->limit, health->timeout
        );
    } else {
        fail(fault, TIMED_OUT, "timed out: no answer from the store for %g s", retry->limit);
    }
}

double retry_after(
    Retry *retry, Setback setback, const char *cause, double progressed, Fault *fault
) {
    Health *health = retry->health;
    const double now = monotonic();
    if (setback == HAS_FAILED) {
        fail(&retry->failure, STORE_FAILED, "%s", cause);
        retry->limit = LESSER(retry->limit, health->failure_timeout);
    } else if (setback == WAS_SILENT) {
        retry->silence = retry->limit;
        /* Otherwise the deadline merely fell during this attempt. */
        if (retry->left > retry->limit / 2 || progressed) retry->failure.kind = NO_FAULT;
    }
    health->retries++;
    if (progressed) {
        retry->progressed = progressed;
        retry->pause = FIRST_PAUSE;
        retry->limit = health->timeout;
    }
    const double jitter = hash_bytes((uintptr_t)retry, &now, sizeof now) / (double)UINT64_MAX;
    const double pause = setback == HAS_STALLED ? 0 : jitter * retry->pause;
    retry->pause = LESSER(2 * retry->pause, LONGEST_PAUSE);
    if (now + pause < retry->progressed + retry->limit) return pause;
    give_up(retry, now, fault);
    return -1;
}

void retry_end(Retry *retry, bool is_answered) {
    Health *health = retry->health;
    health->in_flight--;
    if (!is_answered) return;
    health->last_answer = monotonic();
    health->down_since = health->fail_fast_until = -INFINITY;
}
