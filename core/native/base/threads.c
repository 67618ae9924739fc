#include "base/threads.h"

#include <signal.h>
#include <time.h>

pthread_mutex_t shared_lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
int core_count = 1;

bool start_thread(const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const bool started = pthread_create(&thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    return started;
}

void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void wait_until(pthread_cond_t *condition, double deadline) {
    deadline = LESSER(deadline, INT32_MAX); /* Infinity is no `time_t`. */
    const struct timespec moment = {(time_t)deadline, (deadline - (time_t)deadline) * 1e9};
    pthread_cond_timedwait(condition, &shared_lock, &moment);
}
