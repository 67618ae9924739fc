#include "executor/fetch.h"

#include "disk/stage.h"
#include "executor/download.h"
#include "executor/job.h"
#include "executor/local.h"
#include "executor/scheduler.h"

bool is_pinned_version(
    const char *pinned, int64_t pinned_size, const char *generation, int64_t size
) {
    return (size < 0 || size == pinned_size) &&
           (!*pinned || !*generation || !strcmp(pinned, generation));
}

bool fail_as_changed(Fault *fault) {
    return fail(fault, CHANGED, "changed or deleted while it was open");
}

bool check_size(int64_t size, int64_t limit, Fault *fault) {
    return size <= limit || fail(
                                fault, TOO_LARGE, "its size, %s, is over the limit of %s",
                                human_size(size).text, human_size(limit).text
                            );
}

Request request_copy(const Request *request) {
    Request copy = *request;
    if (copy.pinned) copy.pinned = string_copy(slice_of(copy.pinned));
    value_hold(copy.known);
    return copy;
}

void request_free(Request *request) {
    free(request->pinned);
    value_release(request->known);
}

Fetch *fetch_new(Source *source, const char *key, Lane lane) {
    Fetch *fetch = allocate_small(sizeof *fetch + strlen(key) + 1);
    strcpy(fetch->key, key);
    fetch->source = source_hold(source);
    fetch->lane = lane;
    list_init(&fetch->parts);
    return fetch;
}

void fetch_start(Fetch *fetch) {
    if (fetch->source) fetch->source->fetches++;
    if (fetch->source && fetch->source->disk) stage_start(fetch);
    else fetch_ask_store(fetch);
}

void fetch_set_request(Fetch *fetch, const Request *request) {
    request_free(&fetch->request);
    fetch->request = request_copy(request);
}

static Job *job_of(Link *waiter) { return OWNER(waiter, Task, link)->job; }

void fetch_ask_store(Fetch *fetch) {
    EACH(link, &fetch->parts) {
        EACH(waiter, &OWNER(link, Entry, link)->waiters) job_note_request(job_of(waiter));
    }
    fetch->has_asked_store = true;
    if (fetch->source) retry_begin(&fetch->retry, &fetch->source->health);
    fetch_again(fetch, 0);
}

static void stop_asking(Fetch *fetch, bool is_answered) {
    if (fetch->retry.health) retry_end(&fetch->retry, is_answered);
    if (fetch->download) download_detach(fetch->download);
    if (fetch->local) local_detach(fetch->local);
    fetch->retry = (Retry){0};
    fetch->download = NULL;
    fetch->explanations = 0;
}

bool fetch_accept_age(Fetch *fetch, double confirmed) {
    EACH(link, &fetch->parts) {
        EACH(waiter, &OWNER(link, Entry, link)->waiters) {
            if (confirmed < job_of(waiter)->since) return false;
        }
    }
    EACH(link, &fetch->parts) {
        Entry *entry = OWNER(link, Entry, link);
        if (confirmed < entry->requested) entry->requested = confirmed;
    }
    return true;
}

void fetch_again(Fetch *fetch, double pause) {
    Source *source = fetch->source;
    const double now = monotonic();
    if (pause) fetch->not_before = now + pause;
    else pause = GREATER(0, fetch->not_before - now);
    if (!source) fetch_ask(fetch, CALL_READ);
    else if (source->root) local_start(fetch, pause);
    else if (source->route && now < source->route->expires) download_start(fetch, pause);
    else fetch_ask(fetch, CALL_ROUTE);
}

Task *fetch_first_waiter(Fetch *fetch) {
    for (;;) {
        Link *waiters = &OWNER(fetch->parts.next, Entry, link)->waiters;
        if (!list_is_empty(waiters)) return OWNER(waiters->next, Task, link);
        /* A deserted part goes last, or stopping a job of many would take quadratic time. */
        list_append(&fetch->parts, list_pop(&fetch->parts));
    }
}

void fetch_ask(Fetch *fetch, Call call) { task_call(fetch_first_waiter(fetch), call); }

/* The part of the fetch's `value` that `entry` names. */
static Value *part_of(const Fetch *fetch, Value *value, const Entry *entry) {
    if (entry->name.start == fetch->request.span.start &&
        entry->name.stop == fetch->request.span.stop)
        return value_hold(value);
    const Span wanted = {
        entry->name.start - fetch->request.span.start, entry->name.stop - fetch->request.span.start
    };
    const Span found = span_within(wanted, value->bytes.size);
    Value *part = value_like(value);
    part->blob = blob_hold(value->blob);
    part->bytes = (Slice){value->bytes.data + found.start, found.stop - found.start};
    return part;
}

/* With neither `value` nor `fault`, nobody waits. */
static void end(Fetch *fetch, Value *value, const Fault *fault) {
    EACH(link, &fetch->parts) {
        Entry *entry = OWNER(link, Entry, link);
        Value *part = value ? part_of(fetch, value, entry) : NULL;
        for (Link *waiter; (waiter = list_pop(&entry->waiters));) {
            Task *task = OWNER(waiter, Task, link);
            task->job->has_stalled |= fetch->has_stalled;
            if (!fetch->has_asked_store) task->requested = 0; /* The trace shows no fetch. */
            if (part) task_receive(task, entry, part);
            else task_fail(task, fault);
        }
        /* Only the store can say that something is absent, so that is always worth keeping. */
        entry->is_retained |= part && part->presence == ABSENT;
        entry_settle(entry, part);
    }
    stop_asking(fetch, false);
    if (fetch->stage) stage_detach(fetch->stage);
    if (fetch->source) fetch->source->fetches--;
    scheduler_note_room();
    source_release(fetch->source);
    value_release(value);
    request_free(&fetch->request);
    free(fetch);
}

void fetch_abandon(Fetch *fetch) { end(fetch, NULL, NULL); }

void fetch_fail(Fetch *fetch, const Fault *given) {
    const Fault fault = *given; /* It may lie in the attempt, which is freed first. */
    stop_asking(fetch, fault.kind != TIMED_OUT && fault.kind != STORE_FAILED);
    if (!fetch->stage || !stage_recover(fetch->stage, &fault)) end(fetch, NULL, &fault);
}

void fetch_succeed(Fetch *fetch, Value *value) {
    if (fetch->source) fetch->source->fetched_bytes += value->bytes.size;
    stop_asking(fetch, true);
    if (fetch->stage) stage_take_reply(fetch->stage, value);
    else fetch_deliver(fetch, value);
}

void fetch_deliver(Fetch *fetch, Value *value) {
    const Value *known = fetch->request.known;
    if (value->presence == ABSENT && fetch->request.pinned) {
        Fault fault;
        fail_as_changed(&fault);
        value_release(value);
        end(fetch, NULL, &fault);
        return;
    }
    if (value->presence == UNCHANGED && known) {
        value_release(value);
        value = value_like(known);
        value->blob = blob_hold(known->blob);
        value->bytes = known->bytes;
    }
    value->answered = monotonic();
    end(fetch, value, NULL);
}

void fetch_retry(Fetch *fetch, Setback setback, const char *cause, double progressed) {
    Fault fault;
    const double pause = retry_after(&fetch->retry, setback, cause, progressed, &fault);
    fetch->has_stalled |= setback == HAS_STALLED;
    if (pause < 0) fetch_fail(fetch, &fault);
    else fetch_again(fetch, pause);
}
