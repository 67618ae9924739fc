#include "disk/index.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/list.h"

#define INDEX_FILE "index.sqlite"

enum { SUBFOLDERS = 64, LOCK_SECONDS = 2, MOST_STATEMENTS = 24 };

/* Nothing is synced: the checksums catch what a power cut loses, and a broken index is replaced. */
static const char PRAGMAS[] =
    "PRAGMA synchronous = OFF;"
    "PRAGMA wal_autocheckpoint = 100;"
    "PRAGMA journal_size_limit = 524288;";
static const char CREATE[] =
    "PRAGMA auto_vacuum = FULL;"
    "PRAGMA journal_mode = WAL;"
    "BEGIN IMMEDIATE;"
    "CREATE TABLE IF NOT EXISTS extents ("
    "  id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB, realm TEXT, start INTEGER, stop INTEGER,"
    "  generation BLOB, size INTEGER, mtime_ns INTEGER, gzipped INTEGER,"
    "  checksums BLOB, charged INTEGER, used REAL);"
    "CREATE INDEX IF NOT EXISTS by_place ON extents (name, realm, start);"
    "CREATE INDEX IF NOT EXISTS by_use ON extents (used);"
    "CREATE TABLE IF NOT EXISTS totals (charged INTEGER, capacity INTEGER);"
    "INSERT INTO totals SELECT 0, NULL WHERE NOT EXISTS (SELECT * FROM totals);"
    "CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON extents"
    "  BEGIN UPDATE totals SET charged = charged + new.charged; END;"
    "CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON extents"
    "  BEGIN UPDATE totals SET charged = charged - old.charged; END;"
    "PRAGMA user_version = 1;"
    "COMMIT;";

typedef struct Connection {
    Link link;
    atomic_bool is_orphan; /* Its index has been freed, or belongs to the parent process. */
    sqlite3 *database;
    ino_t inode;
    int count;
    const char *texts[MOST_STATEMENTS];
    sqlite3_stmt *statements[MOST_STATEMENTS];
} Connection;

/* Whoever is inside SQLite holds this for reading, and a fork holds it for writing. */
static pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static _Thread_local bool has_fork_lock;
static bool was_forked_in_use;

static pthread_mutex_t connections_lock = PTHREAD_MUTEX_INITIALIZER;
static Link connections = {&connections, &connections};

void index_init(Index *index, const char *directory) {
    *index =
        (Index){string_copy(slice_of(directory)), .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
    text_format(&index->folder, "%s/" DISK_FOLDER, directory);
    text_format(&index->path, "%s/" INDEX_FILE, index->folder.data);
}

void index_free(Index *index) {
    if (index->connection) index->connection->is_orphan = true;
    free(index->directory);
    text_free(&index->folder);
    text_free(&index->path);
}

void index_path_of(const Index *index, int64_t extent, Text *path) {
    const unsigned subfolder = (uint64_t)extent % SUBFOLDERS;
    const char *digits = "0123456789abcdef";
    text_clear(path);
    text_add(path, index->folder.data, index->folder.size);
    text_add(path, (char[]){'/', digits[subfolder / 16], digits[subfolder % 16], '/'}, 4);
    text_add_number(path, extent);
}

/* As `mkdir -p -m`. */
static bool make_folders(const char *path, mode_t mode) {
    if (!mkdir(path, mode) || errno == EEXIST) return true;
    const char *slash = strrchr(path, '/');
    if (errno != ENOENT || !slash || slash == path) return false;
    char *parent = string_copy((Slice){path, slash - path});
    const bool has_parent = make_folders(parent, slash[1] ? 0777 : mode);
    free(parent);
    return has_parent && (!mkdir(path, mode) || errno == EEXIST);
}

bool index_claim_folder(const Index *index, bool *is_mistake, Fault *fault) {
    const char *folder = index->folder.data;
    struct stat status;
    *is_mistake = true;
    if (make_folders(index->directory, 0700) && make_folders(folder, 0700) &&
        !lstat(folder, &status)) {
        if (!S_ISDIR(status.st_mode))
            return fail(fault, STORE_FAILED, DISK_FOLDER " in it is not a folder");
        if (status.st_uid != geteuid())
            return fail(
                fault, STORE_FAILED,
                "it is private to the user %u; name another folder, or go through that user's "
                "mount",
                status.st_uid
            );
        if (!(status.st_mode & 077) || !chmod(folder, 0700)) return true;
    }
    *is_mistake = errno == ENOTDIR || errno == EACCES || errno == EPERM || errno == ENOENT;
    return fail(fault, STORE_FAILED, errno == ENOTDIR ? "it is not a folder" : "%m");
}

void index_fail(Index *index) {
    if (!index->fault.kind) fail(&index->fault, STORE_FAILED, "%m");
}

static bool check(Index *index, int code) {
    if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE) return true;
    index->is_damaged |= code == SQLITE_CORRUPT || code == SQLITE_NOTADB;
    if (index->fault.kind) return false;
    return fail(&index->fault, STORE_FAILED, "%s", sqlite3_errmsg(index->connection->database));
}

static void connection_free(Connection *connection) {
    for (int at = 0; at < connection->count; at++) sqlite3_finalize(connection->statements[at]);
    sqlite3_close(connection->database);
    free(connection);
}

static void disconnect(Index *index) {
    if (!index->connection) return;
    pthread_mutex_lock(&connections_lock);
    link_remove(&index->connection->link);
    pthread_mutex_unlock(&connections_lock);
    connection_free(index->connection);
    index->connection = NULL;
}

/* A child inherits SQLite's record of its parent's locks, but not the locks. While an inherited
 * connection is open, a new one would trust that record. Closing them must change no file. */
static Connection *connection_new(void) {
    Connection *connection = allocate_small(sizeof *connection);
    pthread_mutex_lock(&connections_lock);
    EACH(link, &connections) {
        Connection *other = OWNER(link, Connection, link);
        if (!other->is_orphan) continue;
        link_remove(link);
        sqlite3_db_config(other->database, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
        connection_free(other);
    }
    list_append(&connections, &connection->link);
    pthread_mutex_unlock(&connections_lock);
    return connection;
}

static void open_database(Index *index) {
    const char *path = index->path.data;
    struct stat status;
    /* We create the file to set its mode. Closing an existing one would drop SQLite's locks. */
    const int created = open(path, O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (created >= 0) close(created);
    if ((created < 0 && errno != EEXIST) || stat(path, &status)) return index_fail(index);
    Connection *connection = index->connection = connection_new();
    connection->inode = status.st_ino;
    const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX;
    if (!check(index, sqlite3_open_v2(path, &connection->database, flags, NULL))) return;
    sqlite3_busy_timeout(connection->database, LOCK_SECONDS * 1000);
    check(index, sqlite3_exec(connection->database, PRAGMAS, NULL, NULL, NULL));
    sqlite3_stmt *version = index_query(index, "PRAGMA user_version", "");
    const bool is_new = index_step(index, version) && !sqlite3_column_int(version, 0);
    sqlite3_reset(version);
    if (is_new) check(index, sqlite3_exec(connection->database, CREATE, NULL, NULL, NULL));
}

static void connect_index(Index *index) {
    struct stat status;
    bool is_mistake;
    if (index->connection && !stat(index->path.data, &status) &&
        status.st_ino == index->connection->inode)
        return;
    disconnect(index);
    if (was_forked_in_use)
        fail(&index->fault, STORE_FAILED, "this process was forked while a disk did not answer");
    if (index->fault.kind || !index_claim_folder(index, &is_mistake, &index->fault)) return;
    /* SQLite does not wait for a process that changes the journal mode at the same moment. */
    const int folder = open(index->folder.data, O_RDONLY | O_CLOEXEC);
    if (folder < 0) return index_fail(index);
    if (flock(folder, LOCK_EX)) index_fail(index);
    else open_database(index);
    flock(folder, LOCK_UN);
    close(folder);
    if (index->fault.kind) disconnect(index);
}

sqlite3_stmt *index_query(Index *index, const char *sql, const char *types, ...) {
    Connection *connection = index->connection;
    if (index->fault.kind) return NULL;
    int slot = 0;
    while (slot < connection->count && connection->texts[slot] != sql) slot++;
    if (slot == MOST_STATEMENTS) abort();
    sqlite3_stmt **kept = &connection->statements[slot];
    if (slot == connection->count) {
        if (!check(index, sqlite3_prepare_v2(connection->database, sql, -1, kept, NULL)))
            return NULL;
        connection->texts[connection->count++] = sql;
    }
    sqlite3_reset(*kept);
    va_list given;
    va_start(given, types);
    for (int at = 1; *types; types++, at++) {
        if (*types == 'i') {
            sqlite3_bind_int64(*kept, at, va_arg(given, int64_t));
        } else if (*types == 'd') {
            sqlite3_bind_double(*kept, at, va_arg(given, double));
        } else if (*types == 't') {
            sqlite3_bind_text(*kept, at, va_arg(given, const char *), -1, SQLITE_STATIC);
        } else {
            const Slice bytes = va_arg(given, Slice);
            sqlite3_bind_blob64(*kept, at, bytes.data, bytes.size, SQLITE_STATIC);
        }
    }
    va_end(given);
    return *kept;
}

bool index_step(Index *index, sqlite3_stmt *statement) {
    if (index->fault.kind) return false;
    const int code = sqlite3_step(statement);
    return check(index, code) && code == SQLITE_ROW;
}

int64_t index_last_id(const Index *index) {
    return sqlite3_last_insert_rowid(index->connection->database);
}

static int remove_unless_index(const char *path, const struct stat *_, int kind, struct FTW *at) {
    if (at->level && strncmp(path + at->base, INDEX_FILE, strlen(INDEX_FILE))) remove(path);
    return 0;
}

/* The index goes last, and its log before it: a new index must not meet the old log. */
static void remove_all(Index *index) {
    static const char *const endings[] = {"-journal", "-wal", "-shm", ""};
    Text path = {0};
    disconnect(index);
    nftw(index->folder.data, remove_unless_index, 4, FTW_DEPTH | FTW_PHYS);
    for (size_t at = 0; at < sizeof endings / sizeof *endings; at++) {
        text_clear(&path);
        text_format(&path, "%s%s", index->path.data, endings[at]);
        if (unlink(path.data) && errno != ENOENT) index_fail(index);
    }
    text_free(&path);
}

static void enter(Index *index) {
    pthread_rwlock_rdlock(&fork_lock);
    index->fault.kind = NO_FAULT;
    index->is_damaged = false;
}

static bool leave(Index *index, Fault *fault) {
    const bool has_failed = index->fault.kind;
    if (has_failed) *fault = index->fault;
    pthread_rwlock_unlock(&fork_lock);
    pthread_mutex_unlock(&index->lock);
    return !has_failed;
}

void index_begin(Index *index, bool writes) {
    pthread_mutex_lock(&index->lock);
    enter(index);
    connect_index(index);
    index_step(index, index_query(index, writes ? "BEGIN IMMEDIATE" : "BEGIN", ""));
}

bool index_end(Index *index, Fault *fault) {
    Connection *connection = index->connection;
    for (int at = 0; connection && at < connection->count; at++)
        if (sqlite3_stmt_busy(connection->statements[at]))
            sqlite3_reset(connection->statements[at]);
    index_step(index, index_query(index, "COMMIT", ""));
    if (index->fault.kind) disconnect(index); /* This rolls back. */
    if (index->is_damaged) {
        index->was_emptied = true;
        remove_all(index);
    }
    return leave(index, fault);
}

bool index_clear(Index *index, Fault *fault) {
    pthread_mutex_lock(&index->lock);
    enter(index);
    remove_all(index);
    return leave(index, fault);
}

static struct timespec lock_deadline(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LOCK_SECONDS + 1; /* Its holder may itself be waiting for a process. */
    return deadline;
}

void index_close(Index *index) {
    const struct timespec deadline = lock_deadline();
    if (pthread_mutex_timedlock(&index->lock, &deadline)) return;
    enter(index);
    disconnect(index);
    leave(index, NULL);
}

static void before_fork(void) {
    const struct timespec deadline = lock_deadline();
    has_fork_lock = !pthread_rwlock_timedwrlock(&fork_lock, &deadline);
}

static void in_parent(void) {
    if (has_fork_lock) pthread_rwlock_unlock(&fork_lock);
}

static void in_child(void) {
    fork_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    was_forked_in_use |= !has_fork_lock;
    if (was_forked_in_use) return;
    EACH(link, &connections) OWNER(link, Connection, link)->is_orphan = true;
}

void index_handle_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }
