/* The disk cache's folder and its index, which any number of processes share through SQLite.
 *
 *     DIR/arrayfs-v1/index.sqlite     a row for each extent: a stretch of one version of an object
 *     DIR/arrayfs-v1/3f/127           the bytes of extent 127, and nothing else
 *
 * A row is written before its file and deleted after it, so whatever a crash leaves behind is
 * counted, and is evicted in its turn. Another layout gets a folder with another number.
 *
 * Python's `sqlite3` must never open the index: it may be another copy of SQLite, and two copies in
 * one process release each other's locks. The folder may be deleted at any time.
 *
 * Any thread may call these functions. They block, so it must not hold the executor's lock.
 */
#pragma once

#include <pthread.h>
#include <sqlite3.h>
#include <stdatomic.h>

#include "base/text.h"

#define DISK_FOLDER "arrayfs-v1"

/* One connection, which is made when it is first needed. */
typedef struct {
    char *directory;
    Text folder, path;
    atomic_bool was_emptied; /* Because it was damaged. Whoever reports that clears this. */
    pthread_mutex_t lock; /* It is held for a transaction, and guards the rest. */
    struct Connection *connection;
    Fault fault; /* The first of this transaction. */
    bool is_damaged;
} Index;

/* These two do not block. */
void index_init(Index *index, const char *directory);
void index_free(Index *index);

/* Make our folder. `is_mistake` tells a wrong path from a failing disk. */
bool index_claim_folder(const Index *index, bool *is_mistake, Fault *fault);
/* Set `path` to that of the file of `extent`. */
void index_path_of(const Index *index, int64_t extent, Text *path);

/* A transaction, which shuts out other writers if it `writes`. After its first failure, statements
 * do nothing and give no rows, so only `index_end` need be checked. */
void index_begin(Index *index, bool writes);
bool index_end(Index *index, Fault *fault);
/* Fail the transaction with `errno`. */
void index_fail(Index *index);

/* `sql` is a constant. `types` has a letter for each argument: i for an int64_t, d for a double,
 * t for a string and b for a Slice. The last two are borrowed until the last row has been read. */
sqlite3_stmt *index_query(Index *index, const char *sql, const char *types, ...);
/* Go to the next row, or give false. For a statement without rows, this is what runs it. */
bool index_step(Index *index, sqlite3_stmt *statement);
int64_t index_last_id(const Index *index);

/* Delete all that the folder holds. */
bool index_clear(Index *index, Fault *fault);
/* It gives up if another thread is stuck on the disk. The next transaction connects again. */
void index_close(Index *index);

/* Once, after `executor_init`, so that a fork waits for transactions before it stops the rest. */
void index_handle_forks(void);
