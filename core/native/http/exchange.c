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

static bool needs_more(const Exchange *exchange) {
    return exchange->sent == exchange->given && exchange->given < exchange->transfer.upload_size;
}

static size_t fill(Transfer *transfer, char *buffer, size_t room) {
    Exchange *exchange = exchange_of(transfer);
    pthread_mutex_lock(&shared_lock);
    const size_t size = LESSER((int64_t)room, exchange->given - exchange->sent);
    exchange->is_starved = !size;
    pthread_mutex_unlock(&shared_lock);
    if (!size) return 0;
    /* No lock is needed, since `exchange_send` is not called while anything is unsent. */
    for (size_t filled = 0; filled < size;) {
        while (exchange->piece_sent == exchange->piece->size)
            exchange->piece++, exchange->piece_sent = 0;
        const size_t part = LESSER(size - filled, exchange->piece->size - exchange->piece_sent);
        memcpy(buffer + filled, exchange->piece->data + exchange->piece_sent, part);
        filled += part, exchange->piece_sent += part;
    }
    pthread_mutex_lock(&shared_lock);
    exchange->sent += size;
    if (needs_more(exchange)) pthread_cond_signal(&exchange->changed);
    pthread_mutex_unlock(&shared_lock);
    return size;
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

void exchange_send(Exchange *exchange, const Slice *pieces, int64_t size) {
    pthread_mutex_lock(&shared_lock);
    exchange->piece = pieces;
    exchange->piece_sent = 0;
    exchange->given += size;
    if (exchange->is_running && exchange->is_starved) network_resume(&exchange->transfer);
    pthread_mutex_unlock(&shared_lock);
}

bool exchange_wait(Exchange *exchange, double seconds, bool can_send) {
    const double deadline = monotonic() + seconds;
    pthread_mutex_lock(&shared_lock);
    while (exchange->is_running && !(can_send && needs_more(exchange)) && monotonic() < deadline)
        wait_until(&exchange->changed, deadline);
    const bool has_ended = !exchange->is_running;
    pthread_mutex_unlock(&shared_lock);
    return has_ended;
}

void exchange_cancel(Exchange *exchange) {
    pthread_mutex_lock(&shared_lock);
    if (exchange->is_running) network_cancel(&exchange->transfer);
    pthread_mutex_unlock(&shared_lock);
}
