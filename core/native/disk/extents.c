#include "disk/extents.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "disk/checksums.h"

enum {
    EXTENT_BYTES = 8 * MiB,
    PAGE = 4 * KiB,
    ROW_BYTES = 400,
    RESERVED_BYTES = 1 * MiB, /* For the index's log and the folders. */
    UNSAVED_USES = 256,
    DROPPED_AT_ONCE = 256, /* Then other processes get their turn. */
    PIECES_AT_ONCE = 32, /* Each holds a descriptor. */
    WARNING_BYTES = 64 * KiB,
};

/* A `Text` also serves as a growing array. */
#define APPEND(array, item) text_add(array, (const char *)&(item), sizeof(item))
#define EACH_ITEM(type, item, array)                                                            \
    for (type *item = (type *)(array).data; item && (char *)item < (array).data + (array).size; \
         item++)

typedef struct {
    int64_t id;
    Span held;
    Slice sums; /* Its own copy. */
} Row;

typedef struct {
    int64_t id;
    double when;
} Use;

/* At most an extent's worth of an update. */
typedef struct {
    const Update *update;
    Span span;
    uint32_t seed;
    Text sums;
} Piece;

/* It has its row and its lock, but not yet its bytes. */
typedef struct {
    int64_t id;
    int descriptor;
    Slice bytes;
} NewFile;

void extents_init(Extents *extents, const char *directory, const char *realm, int64_t capacity) {
    index_init(&extents->reader, directory);
    index_init(&extents->writer, directory);
    extents->realm = string_copy(slice_of(realm));
    extents->capacity = capacity;
    pthread_mutex_init(&extents->lock, NULL);
}

void extents_free(Extents *extents) {
    index_free(&extents->reader);
    index_free(&extents->writer);
    free(extents->realm);
    text_free(&extents->uses);
    text_free(&extents->warnings);
}

static double unix_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static Text take(Extents *extents, Text *shared) {
    pthread_mutex_lock(&extents->lock);
    const Text taken = *shared;
    *shared = (Text){0};
    pthread_mutex_unlock(&extents->lock);
    return taken;
}

Text extents_take_warnings(Extents *extents) {
    Text warnings = take(extents, &extents->warnings);
    if (atomic_exchange(&extents->reader.was_emptied, false) |
        atomic_exchange(&extents->writer.was_emptied, false))
        text_format(
            &warnings, "the index of the cache %s is damaged; emptying it%c",
            extents->reader.directory, 0
        );
    return warnings;
}

static Slice blob_at(sqlite3_stmt *row, int column) {
    const char *data = sqlite3_column_blob(row, column);
    return (Slice){data ? data : "", data ? sqlite3_column_bytes(row, column) : 0};
}

/* A generation is Latin-1, like any header, and the index holds it as UTF-8. */
static void add_as_utf8(Text *text, const char *generation) {
    for (const unsigned char *at = (const unsigned char *)generation; *at; at++)
        if (*at < 0x80) text_add(text, (const char *)at, 1);
        else text_add(text, (char[]){0xC0 | *at >> 6, 0x80 | (*at & 0x3F)}, 2);
}

static void add_as_latin1(Text *text, Slice utf8) {
    for (size_t at = 0; at < utf8.size; at++) {
        unsigned char byte = utf8.data[at];
        if ((byte & 0xFE) == 0xC2 && at + 1 < utf8.size)
            byte = byte << 6 | (utf8.data[++at] & 0x3F);
        text_add(text, (char *)&byte, 1);
    }
}

/* The version that is cached, without bytes, or NULL. */
static Value *find_version(Index *index, Slice name, const char *realm) {
    sqlite3_stmt *row = index_query(
        index,
        "SELECT generation, size, mtime_ns, gzipped FROM extents "
        "WHERE name = ? AND realm = ? LIMIT 1",
        "bt", name, realm
    );
    if (!index_step(index, row)) return NULL;
    Text generation = {0};
    add_as_latin1(&generation, blob_at(row, 0));
    Value *version = value_new(PRESENT, slice_of(text_string(&generation)));
    text_free(&generation);
    version->size = GREATER(0, sqlite3_column_int64(row, 1));
    version->mtime_ns = sqlite3_column_int64(row, 2);
    version->is_gzipped = sqlite3_column_int(row, 3);
    sqlite3_reset(row);
    return version;
}

/* The rows that overlap `span`, in order. */
static Text find_rows(Index *index, Slice name, const char *realm, Span span) {
    sqlite3_stmt *found = index_query(
        index,
        "SELECT id, start, stop, checksums FROM extents "
        "WHERE name = ?1 AND realm = ?2 AND start < ?4 AND stop > ?3 AND start >= ("
        "  SELECT coalesce(max(start), 0) FROM extents"
        "  WHERE name = ?1 AND realm = ?2 AND start <= ?3"
        ") ORDER BY start",
        "btii", name, realm, span.start, span.stop
    );
    Text rows = {0};
    while (index_step(index, found)) {
        const Span held = {sqlite3_column_int64(found, 1), sqlite3_column_int64(found, 2)};
        if (GREATER(held.start, span.start) >= LESSER(held.stop, span.stop)) continue;
        const Slice sums = blob_at(found, 3);
        const Row row = {sqlite3_column_int64(found, 0), held, {string_copy(sums), sums.size}};
        APPEND(&rows, row);
    }
    return rows;
}

static void free_rows(Text *rows) {
    EACH_ITEM(Row, row, *rows) free((void *)row->sums.data);
    text_free(rows);
}

static void remove_extent(Index *index, int64_t id) {
    if (index->fault.kind) return;
    Text path = {0};
    index_path_of(index, id, &path);
    if (unlink(path.data) && errno != ENOENT) index_fail(index);
    text_free(&path);
    index_step(index, index_query(index, "DELETE FROM extents WHERE id = ?", "i", id));
}

/* This frees `ids`. */
static void remove_extents(Index *index, Text *ids) {
    EACH_ITEM(int64_t, id, *ids) remove_extent(index, *id);
    text_free(ids);
}

/* Remove up to `most` of the extents that a query finds, and give their number. */
static size_t remove_found(Index *index, sqlite3_stmt *found, size_t most) {
    Text ids = {0};
    size_t count = 0;
    for (; count < most && index_step(index, found); count++) {
        const int64_t id = sqlite3_column_int64(found, 0);
        APPEND(&ids, id);
    }
    sqlite3_reset(found);
    remove_extents(index, &ids);
    return count;
}

static size_t remove_object(Extents *extents, Slice name, size_t most) {
    Index *index = &extents->writer;
    const char *sql = "SELECT id FROM extents WHERE name = ? AND realm = ?";
    return remove_found(index, index_query(index, sql, "bt", name, extents->realm), most);
}

/* A damaged index can hold any number, which must not overflow a sum. */
static int64_t size_at(sqlite3_stmt *row, int column) {
    const int64_t size = sqlite3_column_int64(row, column);
    return GREATER(0, LESSER(size, INT64_MAX / 4));
}

static void make_room(Extents *extents, int64_t size) {
    Index *index = &extents->writer;
    const int64_t capacity = extents->capacity;
    Text uses = take(extents, &extents->uses), evicted = {0};
    const char *note_use = "UPDATE extents SET used = ? WHERE id = ?";
    EACH_ITEM(Use, use, uses)
    index_step(index, index_query(index, note_use, "di", use->when, use->id));
    text_free(&uses);
    sqlite3_stmt *row = index_query(index, "SELECT charged, capacity FROM totals", "");
    if (!index_step(index, row)) return;
    int64_t used = size_at(row, 0) + size;
    const bool is_resized = sqlite3_column_int64(row, 1) != capacity;
    sqlite3_reset(row);
    if (is_resized)
        index_step(index, index_query(index, "UPDATE totals SET capacity = ?", "i", capacity));
    row = index_query(index, "SELECT id, charged FROM extents ORDER BY used", "");
    while (used > capacity - RESERVED_BYTES && index_step(index, row)) {
        const int64_t id = sqlite3_column_int64(row, 0);
        APPEND(&evicted, id);
        used -= size_at(row, 1);
    }
    sqlite3_reset(row);
    remove_extents(index, &evicted);
    extents->used = GREATER(0, used);
}

bool extents_trim(Extents *extents, Fault *fault) {
    index_begin(&extents->writer, true);
    make_room(extents, 0);
    return index_end(&extents->writer, fault);
}

/* A forked child may share the descriptor, and closing alone would leave the lock with it. */
static void unlock_and_close(int descriptor) {
    flock(descriptor, LOCK_UN);
    close(descriptor);
}

/* False if the extent cannot be read now. If it never can be, its id is added to `lost`. */
static bool read_extent(
    Extents *extents, const Row *row, uint32_t seed, Span part, char *out, Text *lost
) {
    Text path = {0};
    const char *damage = NULL;
    index_path_of(&extents->reader, row->id, &path);
    const int file = open(path.data, O_RDONLY | O_CLOEXEC);
    const int error = file < 0 || flock(file, LOCK_SH | LOCK_NB) ? errno : 0;
    /* It is still being written, or the fault is this process's. */
    const bool is_passing = error == EWOULDBLOCK || error == EMFILE || error == ENFILE;
    if (!error) damage = read_checked(file, row->held, row->sums, seed, part, out);
    else if (!is_passing && error != ENOENT) damage = strerror(error);
    if (file >= 0) close(file);
    if (damage || error == ENOENT) APPEND(lost, row->id);
    extents->damaged += damage != NULL;
    const Use use = {row->id, unix_time()};
    pthread_mutex_lock(&extents->lock);
    if (!error && !damage) APPEND(&extents->uses, use);
    if (damage && extents->warnings.size < WARNING_BYTES)
        text_format(
            &extents->warnings, "%s in the disk cache is damaged (%s); fetching it again%c",
            path.data, damage, 0
        );
    pthread_mutex_unlock(&extents->lock);
    text_free(&path);
    return !error && !damage;
}

/* Fill the bytes of `value`, and give the one span that covers all that could not be filled. */
static Span read_rows(
    Extents *extents, Slice name, Value *value, Span wanted, Text rows, Text *lost
) {
    const uint32_t seed = checksum_seed(name, extents->realm, value);
    Span missing = {wanted.stop, wanted.start};
    int64_t reached = wanted.start;
    EACH_ITEM(Row, row, rows) {
        const Span part = {GREATER(row->held.start, reached), LESSER(row->held.stop, wanted.stop)};
        char *out = value->blob->data + (part.start - wanted.start);
        if (part.start >= part.stop || !read_extent(extents, row, seed, part, out, lost)) continue;
        if (part.start > reached) missing = (Span){LESSER(missing.start, reached), part.start};
        reached = part.stop;
    }
    if (reached < wanted.stop) missing = (Span){LESSER(missing.start, reached), wanted.stop};
    return missing.start < missing.stop ? missing : (Span){0, 0};
}

static void save_uses_if_many(Extents *extents) {
    Fault ignored; /* A cache that is full or read-only can still be read. */
    pthread_mutex_lock(&extents->lock);
    const bool are_many = extents->uses.size >= UNSAVED_USES * sizeof(Use);
    pthread_mutex_unlock(&extents->lock);
    if (!are_many || atomic_exchange(&extents->is_saving, true)) return;
    extents_trim(extents, &ignored);
    extents->is_saving = false;
}

bool extents_read(Extents *extents, const Lookup *lookup, Found *found, Fault *fault) {
    Index *index = &extents->reader;
    Text rows = {0}, lost = {0};
    *found = (Found){0};
    index_begin(index, false);
    Value *value = find_version(index, lookup->name, extents->realm);
    const Span wanted = span_within(lookup->span, value ? value->size : 0);
    const int64_t length = wanted.stop - wanted.start;
    if (length && length <= lookup->limit && *value->generation &&
        (!lookup->pinned ||
         is_pinned_version(lookup->pinned, lookup->pinned_size, value->generation, value->size)))
        rows = find_rows(index, lookup->name, extents->realm, wanted);
    bool is_sound = index_end(index, fault);
    if (is_sound && rows.size && (value->blob = blob_new(length))) {
        value->bytes = (Slice){value->blob->data, length};
        found->missing = read_rows(extents, lookup->name, value, wanted, rows, &lost);
        if (found->missing.stop - found->missing.start < length) found->value = value_hold(value);
        save_uses_if_many(extents);
    }
    value_release(value);
    free_rows(&rows);
    if (!lost.size) return is_sound;
    index_begin(&extents->writer, true);
    remove_extents(&extents->writer, &lost);
    return index_end(&extents->writer, fault);
}

static Slice bytes_in(const Update *update, Span span) {
    return (Slice){
        update->value->bytes.data + (span.start - update->start), span.stop - span.start
    };
}

/* The file is made before the commit, so whoever evicts the row can delete it. */
static int create_file(Index *index, int64_t id) {
    const int flags = O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC;
    Text path = {0};
    index_path_of(index, id, &path);
    int file = open(path.data, flags, 0600);
    if (file < 0 && errno == ENOENT) {
        char *slash = strrchr(path.data, '/');
        *slash = 0;
        const bool has_folder = !mkdir(path.data, 0700);
        *slash = '/';
        if (has_folder) file = open(path.data, flags, 0600);
    }
    if (file < 0 || flock(file, LOCK_EX)) index_fail(index);
    text_free(&path);
    return file;
}

static void add_extent(Extents *extents, const Piece *piece, Span gap, Text *files) {
    if (gap.start >= gap.stop) return;
    Index *index = &extents->writer;
    const Slice name = piece->update->name, bytes = bytes_in(piece->update, gap);
    const Value *value = piece->update->value;
    const int64_t charged = bytes.size + -bytes.size % PAGE + 3 * name.size + ROW_BYTES;
    const bool is_whole = gap.start == piece->span.start && gap.stop == piece->span.stop;
    Text own_sums = {0}, generation = {0};
    if (!is_whole) add_checksums(&own_sums, piece->seed, gap.start, bytes);
    const Text sums = is_whole ? piece->sums : own_sums;
    add_as_utf8(&generation, value->generation);
    make_room(extents, charged);
    sqlite3_stmt *insert = index_query(
        index, "INSERT INTO extents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", "btiibiiibid",
        name, extents->realm, gap.start, gap.stop, (Slice){generation.data, generation.size},
        value->size, value->mtime_ns, (int64_t)value->is_gzipped, (Slice){sums.data, sums.size},
        charged, unix_time()
    );
    index_step(index, insert);
    text_free(&own_sums);
    text_free(&generation);
    if (index->fault.kind) return;
    const NewFile file = {index_last_id(index), create_file(index, index_last_id(index)), bytes};
    if (file.descriptor >= 0) APPEND(files, file);
}

/* Give rows and files to whatever the cache lacks of `piece`. */
static void add_piece(Extents *extents, const Piece *piece, Text *files) {
    const Slice name = piece->update->name;
    const Value *value = piece->update->value;
    Value *known = find_version(&extents->writer, name, extents->realm);
    Text rows = {0};
    if (known && value->presence == PRESENT && known->size == value->size &&
        known->is_gzipped == value->is_gzipped && !strcmp(known->generation, value->generation))
        rows = find_rows(&extents->writer, name, extents->realm, piece->span);
    else if (known) remove_object(extents, name, SIZE_MAX);
    value_release(known);
    int64_t reached = piece->span.start;
    EACH_ITEM(Row, row, rows) {
        add_extent(extents, piece, (Span){reached, row->held.start}, files);
        reached = GREATER(reached, row->held.stop);
    }
    add_extent(extents, piece, (Span){reached, piece->span.stop}, files);
    free_rows(&rows);
}

static bool write_all(int file, Slice bytes, Fault *fault) {
    for (ssize_t count; bytes.size; bytes.data += count, bytes.size -= count)
        if ((count = write(file, bytes.data, bytes.size)) < 0)
            return fail(fault, STORE_FAILED, "%m");
    return true;
}

/* Only the rows are written in the transaction, so that other processes wait little. */
static bool write_pieces(Extents *extents, Piece *pieces, int count, Fault *fault) {
    Index *index = &extents->writer;
    Text files = {0}, unwritten = {0};
    for (Piece *piece = pieces; piece < pieces + count; piece++) {
        const Update *update = piece->update;
        if (update->value->presence != PRESENT) continue;
        piece->seed = checksum_seed(update->name, extents->realm, update->value);
        add_checksums(&piece->sums, piece->seed, piece->span.start, bytes_in(update, piece->span));
    }
    index_begin(index, true);
    for (int at = 0; at < count; at++) add_piece(extents, &pieces[at], &files);
    const bool is_committed = index_end(index, fault);
    bool is_written = is_committed;
    EACH_ITEM(NewFile, file, files) {
        is_written = is_written && write_all(file->descriptor, file->bytes, fault);
        if (is_written || !is_committed) unlock_and_close(file->descriptor);
        else APPEND(&unwritten, *file);
    }
    if (unwritten.size) { /* They stay locked until they are gone, or they would look damaged. */
        index_begin(index, true);
        EACH_ITEM(NewFile, file, unwritten) remove_extent(index, file->id);
        index_end(index, &(Fault){0});
        EACH_ITEM(NewFile, file, unwritten) unlock_and_close(file->descriptor);
    }
    for (int at = 0; at < count; at++) text_free(&pieces[at].sums);
    text_free(&files);
    text_free(&unwritten);
    return is_written;
}

bool extents_write(Extents *extents, const Update *updates, int count, Fault *fault) {
    const int64_t capacity = extents->capacity, step = LESSER(EXTENT_BYTES, capacity / 4);
    Piece pieces[PIECES_AT_ONCE];
    int gathered = 0;
    int64_t gathered_bytes = 0;
    for (const Update *update = updates; update < updates + count; update++) {
        const int64_t size = update->value->bytes.size;
        if (size > capacity - RESERVED_BYTES) continue; /* Its end would evict its start. */
        int64_t done = 0;
        do {
            const int64_t start = update->start + done, length = LESSER(step, size - done);
            pieces[gathered++] = (Piece){update, {start, start + length}};
            done += length;
            if ((gathered_bytes += length) < step && gathered < PIECES_AT_ONCE) continue;
            if (!write_pieces(extents, pieces, gathered, fault)) return false;
            gathered = gathered_bytes = 0;
        } while (done < size);
    }
    return !gathered || write_pieces(extents, pieces, gathered, fault);
}

bool extents_drop_below(Extents *extents, Slice name, Fault *fault) {
    Index *index = &extents->writer;
    size_t size = name.size, count;
    while (size && name.data[size - 1] == '/') size--;
    Text low = {0}, high = {0};
    text_format(&low, "%.*s/", (int)size, name.data);
    text_format(&high, "%.*s0", (int)size, name.data); /* It is the character after the slash. */
    bool is_sound;
    do {
        index_begin(index, true);
        count = remove_object(extents, name, DROPPED_AT_ONCE);
        sqlite3_stmt *below = index_query(
            index, "SELECT id FROM extents WHERE name >= ? AND name < ? AND realm = ?", "bbt",
            slice_of(low.data), slice_of(high.data), extents->realm
        );
        count += remove_found(index, below, DROPPED_AT_ONCE);
    } while ((is_sound = index_end(index, fault)) && count);
    text_free(&low);
    text_free(&high);
    return is_sound;
}

bool extents_usage(Extents *extents, Usage *usage, Fault *fault) {
    Index *index = &extents->reader;
    *usage = (Usage){0, -1, 0};
    index_begin(index, false);
    sqlite3_stmt *row = index_query(
        index,
        "SELECT charged, coalesce(capacity, -1),"
        "  (SELECT count(*) FROM (SELECT DISTINCT name, realm FROM extents)) FROM totals",
        ""
    );
    if (index_step(index, row))
        *usage = (Usage){size_at(row, 0), sqlite3_column_int64(row, 1), size_at(row, 2)};
    return index_end(index, fault);
}
