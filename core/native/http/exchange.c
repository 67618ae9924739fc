#include "http/exchange.h"

#include <math.h>

#include "base/threads.h"
#include "http/network.h"

static Exchange *exchange_of(Transfer *transfer) { return OWNER(transfer, Exchange, transfer); }

static bool take_head(Transfer *transfer) { return true; }

static bool take_body(Transfer *transfer, Slice bytes, double now) {
    Exchange *exchange = exchange_of(transfer);
    text_add(
        &exchange->body, bytes.data, LESSER(bytes.size, exchange->limit - exchange->body.size)
    );
    exchange->received += bytes.size;
    if (exchange->body.size < exchange->limit) return true;
    const int64_t length = transfer_length(transfer), received = exchange->received;
    return length < 0 ? received <= exchange->counted : length <= received + DRAINED_BYTES;
}

static size_t fill(Transfer *transfer, char *buffer, size_t room) {
    Exchange *exchange = exchange_of(transfer);
    pthread_mutex_lock(&shared_lock);
    const Slice next = {exchange->unsent.data, LESSER(room, exchange->unsent.size)};
    exchange->is_starved = !next.size;
    pthread_mutex_unlock(&shared_lock);
    if (!next.size) return 0;
    memcpy(buffer, next.data, next.size);
    pthread_mutex_lock(&shared_lock);
    exchange->unsent.data += next.size;
    if (!(exchange->unsent.size -= next.size)) pthread_cond_signal(&exchange->changed);
    pthread_mutex_unlock(&shared_lock);
    return next.size;
}

static void end(Transfer *transfer, Ending ending) {
    Exchange *exchange = exchange_of(transfer);
    pthread_mutex_lock(&shared_lock);
    if (ending == STALLED && !transfer->is_cancelled) {
        text_clear(&exchange->body);
        exchange->received = 0;
        network_start(transfer);
    } else {
        exchange->ending = ending == STALLED ? CANCELLED : ending;
        exchange->is_running = false;
        pthread_cond_signal(&exchange->changed);
    }
    pthread_mutex_unlock(&shared_lock);
}

bool exchange_start(Exchange *exchange) {
    static const TransferHandlers handlers = {NULL, take_head, take_body, fill, end};
    exchange->transfer.handlers = &handlers;
    exchange->transfer.deadline = INFINITY; /* The caller cancels it. */
    condition_init(&exchange->changed);
    pthread_mutex_lock(&shared_lock);
    const bool started = exchange->is_running = network_start(&exchange->transfer);
    pthread_mutex_unlock(&shared_lock);
    return started;
}

void exchange_send(Exchange *exchange, Slice bytes) {
    pthread_mutex_lock(&shared_lock);
    exchange->unsent = bytes;
    if (exchange->is_running && exchange->is_starved) network_resume(&exchange->transfer);
    while (exchange->is_running && exchange->unsent.size)
        pthread_cond_wait(&exchange->changed, &shared_lock);
    pthread_mutex_unlock(&shared_lock);
}

bool exchange_wait(Exchange *exchange, double seconds) {
    const double deadline = monotonic() + seconds;
    pthread_mutex_lock(&shared_lock);
    while (exchange->is_running && monotonic() < deadline) wait_until(&exchange->changed, deadline);
    const bool has_ended = !exchange->is_running;
    pthread_mutex_unlock(&shared_lock);
    return has_ended;
}

void exchange_cancel(Exchange *exchange) {
    pthread_mutex_lock(&shared_lock);
    if (exchange->is_running) network_cancel(&exchange->transfer);
    pthread_mutex_unlock(&shared_lock);
}
