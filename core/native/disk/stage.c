#include "disk/stage.h"

#include <math.h>
#include <sys/resource.h>

#include "disk/disk.h"
#include "executor/blocking.h"
#include "executor/scheduler.h"

enum {
    SAMPLED_LOOKUPS = 4,
    MOST_WRITERS = 4,
    BATCH_UPDATES = 128,
    BATCH_BYTES = 2 * MiB, /* More than this is worth another writer. */
};

/* What the store is asked for. */
typedef enum { EVERYTHING, THE_REST, ACCESS, FRESHNESS } Question;

struct DiskStage {
    /* Locked. */
    BlockingCall call;
    Link link; /* Among the disk's unwritten stages. */
    Fetch *fetch;
    bool has_worker, is_stuck;
    Question question;
    double asked;
    /* While it has a worker, the rest is that worker's. */
    Disk *disk;
    Text name;
    Request wanted;
    Found found;
    Value *reply;
    int64_t reply_start;
    Value *result; /* What the fetch gets once `reply` is written. */
};

typedef struct {
    BlockingCall call;
    Disk *disk;
    bool is_stuck;
    int count;
    DiskStage *stages[BATCH_UPDATES];
} Writer;

static Slice name_of(const DiskStage *stage) { return (Slice){stage->name.data, stage->name.size}; }

static DiskStage *stage_new(Fetch *fetch) {
    DiskStage *stage = fetch->stage = allocate_small(sizeof *stage);
    stage->fetch = fetch;
    stage->disk = disk_hold(fetch->source->disk);
    stage->name = disk_name(stage->disk, fetch->key);
    stage->wanted = request_copy(&fetch->request);
    return stage;
}

static void stage_free(DiskStage *stage) {
    if (stage->link.next) stage->disk->unwritten_bytes -= stage->reply->bytes.size;
    link_remove(&stage->link);
    link_remove(&stage->call.link);
    request_free(&stage->wanted);
    value_release(stage->found.value);
    value_release(stage->reply);
    value_release(stage->result);
    text_free(&stage->name);
    disk_release(stage->disk);
    free(stage);
}

void stage_detach(DiskStage *stage) {
    stage->fetch->stage = NULL;
    stage->fetch = NULL;
    if (!stage->has_worker) stage_free(stage);
}

/* Its worker has returned. False if its fetch has gone meanwhile, and now the stage has too. */
static bool take_back(DiskStage *stage) {
    stage->has_worker = false;
    link_remove(&stage->call.link);
    if (stage->fetch) return true;
    stage_free(stage);
    return false;
}

/* Writing. */

static void hand_over(DiskStage *stage) { fetch_deliver(stage->fetch, value_hold(stage->result)); }

static DiskStage *next_unwritten(Disk *disk) {
    Link *link = list_pop(&disk->unwritten);
    DiskStage *stage = link ? OWNER(link, DiskStage, link) : NULL;
    if (stage) disk->unwritten_bytes -= stage->reply->bytes.size;
    return stage;
}

static void run_writer(BlockingCall *call);
static void watch_writer(BlockingCall *call, double now);

/* While one writer is at work, small updates gather for its next transaction. */
static void start_writer(Disk *disk) {
    if (list_is_empty(&disk->unwritten) || disk->has_idle_writer) return;
    if (disk->writers >= (disk->unwritten_bytes < BATCH_BYTES ? 1 : MOST_WRITERS)) return;
    Writer *writer = allocate_small(sizeof *writer);
    writer->disk = disk_hold(disk);
    disk->writers++;
    disk->has_idle_writer = true;
    blocking_start(&writer->call, SMALL, run_writer, watch_writer);
}

static void write_batch(Writer *writer) {
    Disk *disk = writer->disk;
    Update updates[BATCH_UPDATES];
    Fault fault;
    for (int64_t size = 0; writer->count < BATCH_UPDATES && size < BATCH_BYTES; writer->count++) {
        DiskStage *stage = writer->stages[writer->count] = next_unwritten(disk);
        if (!stage) break;
        stage->has_worker = true;
        updates[writer->count] = (Update){name_of(stage), stage->reply, stage->reply_start};
        size += stage->reply->bytes.size;
    }
    start_writer(disk);
    scheduler_yield(writer->call.has_core);
    executor_unlock();
    const bool is_written = extents_write(&disk->extents, updates, writer->count, &fault);
    executor_lock();
    disk_note_return(disk, DISK_WRITE, writer->call.started, is_written ? NULL : &fault);
    for (int at = 0; at < writer->count; at++)
        if (take_back(writer->stages[at])) hand_over(writer->stages[at]);
}

static void run_writer(BlockingCall *call) {
    Writer *writer = OWNER(call, Writer, call);
    Disk *disk = writer->disk;
    disk->has_idle_writer = false;
    if (disk_is_suspended(disk, DISK_WRITE))
        for (DiskStage *stage; (stage = next_unwritten(disk));) hand_over(stage);
    if (!list_is_empty(&disk->unwritten)) write_batch(writer);
    link_remove(&call->link);
    if (writer->is_stuck) disk->stuck_calls--;
    else disk->writers--;
    start_writer(disk);
    disk_release(disk);
    free(writer);
}

static void watch_writer(BlockingCall *call, double now) {
    Writer *writer = OWNER(call, Writer, call);
    Disk *disk = writer->disk;
    if (writer->is_stuck || now < call->started + disk->timeout) return;
    writer->is_stuck = true;
    disk->stuck_calls++;
    disk->writers--;
    disk_note_silence(disk, DISK_WRITE);
    for (int at = 0; at < writer->count; at++)
        if (writer->stages[at]->fetch) hand_over(writer->stages[at]);
    start_writer(disk); /* It will find the disk suspended, and let the others go. */
}

static void write_and_deliver(DiskStage *stage, Value *result) {
    Disk *disk = stage->disk;
    stage->result = value_hold(result);
    if (disk_is_suspended(disk, DISK_WRITE)) return hand_over(stage);
    list_append(&disk->unwritten, &stage->link);
    disk->unwritten_bytes += stage->reply->bytes.size;
    start_writer(disk);
}

/* Asking the store. */

static void ask(DiskStage *stage, Question question) {
    const Found *found = &stage->found;
    Request request = stage->wanted;
    const int64_t limit = request.limit; /* Other readers join the fetch only if it suits them. */
    if (question == THE_REST)
        request = (Request){found->missing, limit, found->value->generation, found->value->size};
    else if (question == ACCESS) request = (Request){{0, 1}, limit, .known = found->value};
    else if (question == FRESHNESS) request.known = found->value;
    stage->question = question;
    stage->asked = monotonic();
    fetch_set_request(stage->fetch, &request);
    if (question == EVERYTHING) {
        value_release(found->value);
        stage->found = (Found){0};
    }
    fetch_ask_store(stage->fetch);
}

static void serve_found(DiskStage *stage) {
    Value *value = stage->found.value;
    stage->disk->hit_bytes += value->bytes.size;
    value->is_from_disk = true;
    fetch_deliver(stage->fetch, value_hold(value));
}

/* Copying takes too long for the lock, or for the network's thread. */
static void run_merge(BlockingCall *call) {
    DiskStage *stage = OWNER(call, DiskStage, call);
    Value *whole = stage->found.value;
    const Slice rest = stage->reply->bytes;
    const int64_t start = span_within(stage->wanted.span, whole->size).start;
    stage->has_worker = true;
    executor_unlock();
    memcpy(whole->blob->data + (stage->reply_start - start), rest.data, rest.size);
    executor_lock();
    stage->disk->hit_bytes += whole->bytes.size - rest.size;
    if (take_back(stage)) write_and_deliver(stage, whole);
}

/* A reply need not name the generation that it was pinned to. This takes over `reply`. */
static Value *with_generation(Value *reply, const char *generation) {
    if (!strcmp(reply->generation, generation)) return reply;
    Value *named = value_new(PRESENT, slice_of(generation));
    named->size = reply->size;
    named->mtime_ns = reply->mtime_ns;
    named->is_gzipped = reply->is_gzipped;
    named->blob = blob_hold(reply->blob);
    named->bytes = reply->bytes;
    value_release(reply);
    return named;
}

/* Note what the reply confirms, and keep it. True if the cache should hear of it. */
static bool note_reply(DiskStage *stage, Value *reply) {
    const Request *asked = &stage->fetch->request;
    const bool is_present = reply->presence == PRESENT;
    if (is_present && asked->pinned && *asked->pinned)
        reply = with_generation(reply, asked->pinned);
    const Span span = span_within(asked->span, GREATER(0, reply->size));
    const char *generation =
        reply->presence == UNCHANGED && asked->known ? asked->known->generation : reply->generation;
    /* A pinned read proves that we may read the object, but not always that it is current. */
    const double when = is_present && asked->pinned ? -INFINITY : stage->asked;
    confirm(&stage->disk->confirmations, stage->fetch->key, generation, when);
    value_release(stage->reply);
    stage->reply = reply;
    stage->reply_start = span.start;
    if (reply->presence == ABSENT) return asked->known;
    return is_present && *generation && (!asked->pinned || *asked->pinned) && reply->bytes.size &&
           (int64_t)reply->bytes.size == span.stop - span.start;
}

void stage_take_reply(DiskStage *stage, Value *reply) {
    const Question question = stage->question;
    const bool is_news = note_reply(stage, reply);
    reply = stage->reply;
    fetch_set_request(stage->fetch, &stage->wanted);
    if (question == THE_REST) {
        if (is_news && reply->is_gzipped == stage->found.value->is_gzipped &&
            reply->size == stage->found.value->size)
            blocking_start(&stage->call, stage->fetch->lane, run_merge, NULL);
        else ask(stage, EVERYTHING);
    } else if (question != EVERYTHING && reply->presence == UNCHANGED) {
        serve_found(stage);
    } else if (question == ACCESS && reply->presence == PRESENT) {
        /* It has been replaced, but what was found is what was pinned. */
        if (is_news) write_and_deliver(stage, stage->found.value);
        else serve_found(stage);
    } else if (is_news) {
        write_and_deliver(stage, reply);
    } else {
        fetch_deliver(stage->fetch, value_hold(reply));
    }
}

bool stage_recover(DiskStage *stage, const Fault *fault) {
    if (fault->kind != CHANGED || stage->question != THE_REST || stage->wanted.pinned) return false;
    ask(stage, EVERYTHING);
    return true;
}

/* Looking on the disk. */

static void use_found(DiskStage *stage) {
    const Found *found = &stage->found;
    if (!found->value) return ask(stage, EVERYTHING);
    if (found->missing.stop) return ask(stage, THE_REST);
    const Confirmation *known = confirmation_of(&stage->disk->confirmations, stage->fetch->key);
    /* A listing gives the generation even to those who may not read the object. */
    if (stage->wanted.pinned && !(known && *known->generation)) return ask(stage, ACCESS);
    if (!stage->wanted.pinned && !(known && !strcmp(known->generation, found->value->generation) &&
                                   fetch_accept_age(stage->fetch, known->when)))
        return ask(stage, FRESHNESS);
    serve_found(stage);
}

static long blocks_read(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_inblock;
}

static void run_lookup(BlockingCall *call) {
    DiskStage *stage = OWNER(call, DiskStage, call);
    Disk *disk = stage->disk;
    if (disk_is_suspended(disk, DISK_READ)) {
        link_remove(&call->link);
        return ask(stage, EVERYTHING);
    }
    const Request *wanted = &stage->wanted;
    const Lookup lookup = {
        name_of(stage), wanted->span, wanted->limit, wanted->pinned, wanted->pinned_size
    };
    const bool is_sampled = disk->lookups++ % SAMPLED_LOOKUPS == 0;
    Fault fault;
    stage->has_worker = true;
    /* From the page cache, a lookup is work for a core. From the disk, many should wait at once. */
    if (disk->blocking > 0.5) scheduler_yield(call->has_core);
    executor_unlock();
    const long blocks = is_sampled ? blocks_read() : 0;
    const bool is_sound = extents_read(&disk->extents, &lookup, &stage->found, &fault);
    const bool has_blocked = is_sampled && blocks_read() > blocks;
    executor_lock();
    if (is_sampled) disk->blocking += (has_blocked - disk->blocking) / 4;
    disk->stuck_calls -= stage->is_stuck;
    disk_note_return(disk, DISK_READ, call->started, is_sound ? NULL : &fault);
    if (take_back(stage)) use_found(stage);
}

static void watch_lookup(BlockingCall *call, double now) {
    DiskStage *stage = OWNER(call, DiskStage, call);
    Fetch *fetch = stage->fetch;
    if (stage->is_stuck || now < call->started + stage->disk->timeout) return;
    stage->is_stuck = true;
    stage->disk->stuck_calls++;
    disk_note_silence(stage->disk, DISK_READ);
    if (!fetch) return;
    stage_detach(stage);
    ask(stage_new(fetch), EVERYTHING);
}

void stage_start(Fetch *fetch) {
    DiskStage *stage = stage_new(fetch);
    const Request *wanted = &stage->wanted;
    /* Whoever knows a version has its bytes. And without a generation, nothing is cached. */
    if (wanted->known || (wanted->pinned && !*wanted->pinned)) ask(stage, EVERYTHING);
    else blocking_start(&stage->call, fetch->lane, run_lookup, watch_lookup);
}
