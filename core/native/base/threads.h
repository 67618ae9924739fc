/* Native threads, and the one lock on the state that they share. */
#pragma once

#include <pthread.h>

#include "base/base.h"

/* It guards every queue, the caches, and all that a header calls "locked". Nothing slow happens
 * under it. Outside `http/`, take it by `executor_lock`. */
extern pthread_mutex_t shared_lock;

/* Start a detached thread that takes no signals. False if the system has no room for one. */
bool start_thread(const char *name, void *(*run)(void *), void *argument);

/* Wait on `condition`, with the lock held, until `deadline` on the monotonic clock at most. */
void wait_until(pthread_cond_t *condition, double deadline);
void condition_init(pthread_cond_t *condition);

/* How many threads may compute at once. Python sets it, from the affinity and the cgroup. */
extern int core_count;
