/* The disk cache of one store: what it holds, what the store has confirmed, and the disk's health.
 *
 * A disk that fails is left alone for a while, and one that hangs until it has answered.
 */
#pragma once

#include "disk/confirmations.h"
#include "disk/extents.h"

typedef enum { DISK_READ, DISK_WRITE, DISK_ACTIONS } DiskAction;

/* For the trace. Python reads it as three doubles. */
typedef struct {
    double action, began, ended;
} DiskStep;

typedef struct Disk {
    atomic_int references;
    Extents extents;
    char *url, *prefix; /* The name of the empty key, and what comes before any other. */
    double timeout;
    /* Locked. */
    Confirmations confirmations;
    int64_t hit_bytes, errors;
    DiskAction failed_action;
    Fault last_fault;
    double suspended_until[DISK_ACTIONS];
    int stuck_calls;
    double blocking; /* The share of recent lookups that the page cache could not answer. */
    int64_t lookups;
    Link unwritten; /* The stages that wait for a writer. */
    int64_t unwritten_bytes;
    int writers;
    bool has_idle_writer; /* One of them waits for a worker. */
    Text steps; /* Those that Python has not taken yet. */
} Disk;

/* It has one reference at first. Any thread may hold and release it, and release NULL too. */
Disk *disk_new(
    const char *directory, const char *realm, const char *url, const char *prefix, int64_t capacity,
    double timeout
);
Disk *disk_hold(Disk *disk);
void disk_release(Disk *disk);

/* The name of `key` in the index. Any thread may call it, and the caller frees the result. */
Text disk_name(const Disk *disk, const char *key);

/* The rest needs the lock. */

bool disk_is_suspended(const Disk *disk, DiskAction action);
void disk_note_failure(Disk *disk, DiskAction action, const Fault *fault);
/* A call has passed its deadline. */
void disk_note_silence(Disk *disk, DiskAction action);
/* A call that began then has just returned. `fault` is NULL if it has succeeded. */
void disk_note_return(Disk *disk, DiskAction action, double began, const Fault *fault);
