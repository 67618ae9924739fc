#include "disk/disk.h"

enum { SUSPEND_SECONDS = 5, SUSPEND_TIMEOUTS = 6, KEPT_STEP_BYTES = 1 * MiB };

Disk *disk_new(
    const char *directory, const char *realm, const char *url, const char *prefix, int64_t capacity,
    double timeout
) {
    Disk *disk = allocate_small(sizeof *disk);
    disk->references = 1;
    extents_init(&disk->extents, directory, realm, capacity);
    disk->url = string_copy(slice_of(url));
    disk->prefix = string_copy(slice_of(prefix));
    disk->timeout = timeout;
    confirmations_init(&disk->confirmations);
    list_init(&disk->unwritten);
    return disk;
}

Disk *disk_hold(Disk *disk) {
    disk->references++;
    return disk;
}

void disk_release(Disk *disk) {
    if (!disk || --disk->references) return;
    extents_free(&disk->extents);
    confirmations_free(&disk->confirmations);
    text_free(&disk->steps);
    free(disk->url);
    free(disk->prefix);
    free(disk);
}

Text disk_name(const Disk *disk, const char *key) {
    Text name = {0};
    text_add_string(&name, *key ? disk->prefix : disk->url);
    text_add_string(&name, key);
    return name;
}

bool disk_is_suspended(const Disk *disk, DiskAction action) {
    return disk->stuck_calls || monotonic() < disk->suspended_until[action];
}

static void suspend(Disk *disk, DiskAction action, double seconds) {
    const double until = monotonic() + seconds;
    disk->suspended_until[action] = GREATER(disk->suspended_until[action], until);
}

void disk_note_failure(Disk *disk, DiskAction action, const Fault *fault) {
    suspend(disk, action, SUSPEND_SECONDS);
    disk->errors++;
    disk->failed_action = action;
    disk->last_fault = *fault;
}

void disk_note_silence(Disk *disk, DiskAction action) {
    disk_note_failure(disk, action, &(Fault){TIMED_OUT, "it does not answer"});
    for (DiskAction each = 0; each < DISK_ACTIONS; each++)
        suspend(disk, each, SUSPEND_TIMEOUTS * disk->timeout);
}

void disk_note_return(Disk *disk, DiskAction action, double began, const Fault *fault) {
    const DiskStep step = {action, began, monotonic()};
    if (disk->steps.size < KEPT_STEP_BYTES) text_add(&disk->steps, (char *)&step, sizeof step);
    if (fault) disk_note_failure(disk, action, fault);
}
