/* What the store has last told this mount of each key. The most recent 50,000 are remembered.
 *
 * All of it needs the executor's lock. Strings are copied.
 */
#pragma once

#include "base/list.h"

typedef struct Confirmation {
    struct Confirmation *next_in_bucket;
    Link link;
    char *generation; /* It is empty unless the store has let us read the object. */
    double when; /* The generation was current at this time or later. */
    char key[];
} Confirmation;

typedef struct {
    Confirmation **buckets;
    Link by_age;
    int count;
} Confirmations;

void confirmations_init(Confirmations *all);
void confirmations_free(Confirmations *all);

/* NULL if there is none. It lasts until the next change. */
const Confirmation *confirmation_of(Confirmations *all, const char *key);
/* It does nothing if something later is known: a read that began before a write may be stale. */
void confirm(Confirmations *all, const char *key, const char *generation, double when);
